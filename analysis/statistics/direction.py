"""Telling from a metric's name which way is better."""

import re
from typing import Literal

_LOWER = re.compile(
    r"(loss(es)?|errors?|perplexity|entropy)\b|\b(bce|bpb|bpc|bpd|brier|ce|cer|cost|distance|ece"
    r"|eer|epe|err|fid|fnr|fpr|hausdorff|hd|kl|latency|lpips|mae|mape|mse|nll|ppl|regret|rmse"
    r"|rmsle|smape|time|wer|xent|(bits|nats) per|abs ?rel|(min)?[af]de|chamfer|crps|der|fvd"
    r"|hallucinations?|kid|mpjpe|niqe|ter|toxicity)\b"
)
_HIGHER = re.compile(
    r"(accuracy|iou)\b|\b(acc|ap|auc|auprc|auroc|bleu|chrf|cider|correct|corr|correlation|dice|dsc"
    r"|em|exact match|f measure|hits?|jaccard|kappa|likelihood|map|matthews|mcc|meteor|mrr|ndcg"
    r"|pass|pearsonr?|pesq|precision|psnr|recall|return|reward|rouge[a-z]*|sacrebleu|sdr"
    r"|sensitivity|snr|spearmanr?|specificity|ssim|success|tpr)\b"
)
_HIGHER_WITH_DIGITS = re.compile(r"(?<![a-z])(f1|r2|top[ _-]?\d)", re.I)
_TURNS_IT_ROUND = re.compile(r"\b(drop|gap|delta|diff|decrease|reduction|minus|inverse|inv)\b")


def usual_direction(metric: str) -> Literal["min", "max"] | None:
    spaced = re.sub(
        r"\\[A-Za-z]|(?<=[a-z])(?=[A-Z])",
        " ",
        re.sub("IoU|mAP|nDCG", lambda m: f" {m[0].lower()}", metric),
    )
    words = " ".join(re.findall(r"[a-z]+", spaced.lower()))
    if re.search(r"\bneg(ative)?\b", words):  # a negated error rises; a negated likelihood falls
        return "min" if "likelihood" in words else "max" if _LOWER.search(words) else None
    higher = _HIGHER.search(words) or _HIGHER_WITH_DIGITS.search(metric)
    if _LOWER.search(words):  # dice_loss and top1_error, but not tpr_at_fpr
        is_a_loss = re.search(r"\b(loss|err|error)\b", words) and not re.search(r"acc\w*$", words)
        return "min" if is_a_loss or not higher else None
    if higher and not _TURNS_IT_ROUND.search(words):
        return "max"
    return None


def is_accuracy(metric: str) -> bool:
    """Whether it is named like the share of items whose largest output is the right class."""
    named = re.search(r"(?<![a-z])(acc(uracy)?|top.?1)(?![a-z])", metric, re.I)
    return bool(named) and usual_direction(metric) == "max" and not re.search("[2-9]|10", metric)
