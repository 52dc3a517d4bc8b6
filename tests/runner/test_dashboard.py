import signal

import mlflow
import pytest
from mlflow.entities import Metric, Param
from playwright.sync_api import expect

from tests.project import QUICK, finish, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.extras("diff", "plots", "mlflow")]


def test_from_the_printed_link_to_the_verdict_and_the_report(page, project):
    assert project.run("diff", "variant=explicit_norm", "--fixed-shapes", *QUICK).status == 0
    project.trial("variant=chained_interp", "seed=range(3,8)", *QUICK)
    client = mlflow.MlflowClient()
    [trial] = client.search_runs(["1"], "tags.kind = 'trial'")
    by_seed = client.get_metric_history(trial.info.run_id, "miou by seed/variant")
    assert {point.step: point.value for point in by_seed} == dict(
        enumerate(project.scores_of("chained_interp"), 3)
    )
    found, dashboard = project.comparison(), project.start("ui", "--port", "0")
    try:
        link = dashboard.stdout.readline().strip()
        assert link.startswith("http://127.0.0.1:")
        page.goto(link)
        expect.set_options(timeout=60_000)
        expect(
            page.get_by_text(f"{found['verdict']}: chained_interp on unet").first
        ).to_be_visible()
        expect(page.get_by_text(found["sentence"])).to_be_visible()
        expect(page.get_by_text("interval_low").first).to_be_visible()
        page.get_by_text("Show more").click()
        page.wait_for_function("document.querySelector('img[src*=evidence]').naturalWidth > 0")
        page.get_by_role("tab", name="Model metrics").click()
        for section in ("miou by seed", "median training loss"):
            expect(page.get_by_text(section).first).to_be_visible()
        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_text("report.html").first.click()
        report = page.frame_locator("iframe")
        expect(report.get_by_text(found["sentence"])).to_be_visible()
        assert report.locator("img").first.evaluate("image => image.naturalWidth") > 0

        table = next(line for line in dashboard.stderr if "one table" in line).split()[-1]
        page.goto(table)
        expect(page.get_by_text("2 matching runs")).to_be_visible()
        expect(page.locator(".ag-cell[col-id*=gap]").first).to_contain_text(
            f"{found['gap']:.5f}"[:5]
        )
        page.get_by_text("explicit_norm against baseline on unet").click()
        expect(page.get_by_text("agree on ordinary input").first).to_be_visible()
    finally:
        dashboard.send_signal(signal.SIGINT)
        finish(dashboard, 130)
    wait_until(lambda: not project.processes(), 10)


def test_compare_reads_every_page_of_anyones_experiment(project):
    client = mlflow.MlflowClient()
    experiment = client.create_experiment("their's")
    for number in range(1010):
        run = client.create_run(experiment).info.run_id
        seed, arm = divmod(number, 2)
        loss = float("inf") if number == 1 else seed + arm * (1 + seed % 7)
        params = [Param("op", ("old", "new")[arm]), Param("rng", str(seed))]
        client.log_batch(run, [Metric("val/loss", loss, 0, 0)], params)
        client.set_terminated(run)
    flags = [
        "--experiment",
        "their's",
        "--metric",
        "val/loss",
        "--arm-param",
        "op",
        "--seed-param",
        "rng",
    ]
    [found] = project.run("compare", "--json", *flags).json()["comparisons"]
    assert (found["verdict"], found["seeds"], found["gap"]) == ("inconclusive", 504, 4)
    # The gap is real and far inside the margin, and the run that diverged withholds equivalent.
    assert found["beyond_noise"] and found["variant_scores"]["diverged"] == 1
    project.run("compare", "--experiment", "theirs").refused("Did you mean their's")
