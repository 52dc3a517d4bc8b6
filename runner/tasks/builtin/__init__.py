"""Segmentation and video classification, trained by our own loop."""

from runner.tasks.builtin.task import SegmentationTask, VideoTask

KINDS = {"unet": SegmentationTask, "video": VideoTask}
