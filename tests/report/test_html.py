import json
import re
import shutil
from pathlib import Path

from markdown_it import MarkdownIt

from kdtool.report.charts import MAX_POINTS
from tests.support import run_cli

UNTRAINED = ("--no-export", "--recipe", "kd", "--set", "train.learning_rate=1e-9")


def test_report_starts_with_headlines_and_its_command_reproduces_run(run_copy, page, open_report):
    text = open_report(run_copy / "report.html")
    assert re.match(
        r".*\s+100%\s+of the teacher's accuracy.*smaller.*than the teacher.*from the teacher", text, re.S
    )
    assert page.locator("svg").count() == 3
    _, *arguments = page.inner_text("pre").split()
    assert run_cli(*arguments, "--no-export", "--json").json["control"]["accuracy"] > 0


def test_class_names_are_escaped_in_every_output(distill, data, page, open_report):
    names = {"blue": "<script>alert(1)</script>", "green": "[red]x", "red": "=1+1"}
    rows = [f"{file},{names[file.parent.name]},{file.parts[-3]}" for file in data.glob("*/*/*")]
    Path("data.csv").write_text("\n".join(["path,label,split", *rows]))
    distill("--data", "data.csv", *UNTRAINED)
    stdout = run_cli(
        "eval", "run", "--data", "data.csv", "--markdown", "job.md", "--predictions", "p.csv"
    ).stdout
    report_text = open_report("run/report.html")
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)")[:1] == [144]
    assert ",'=1+1," in Path("p.csv").read_text()
    for markdown_file in ("job.md", "run/student/README.md"):
        page.set_content(MarkdownIt().enable("table").render(Path(markdown_file).read_text()))
        outputs = (stdout, report_text, page.inner_text("body"))
        assert all(name in output for name in names.values() for output in outputs)


def test_report_collapses_long_class_table(run_copy, open_report):
    details = json.loads((run_copy / "details.json").read_text())
    scores = {f"{'long_' * 20}{index}": index / 10 for index in range(1000)}
    details["per_class"] = dict.fromkeys(details["per_class"], scores)
    (run_copy / "details.json").write_text(json.dumps(details))
    run_cli("report", run_copy)
    assert open_report("run/report.html").count("long_" * 20) == 15


def test_comparison_has_notes_of_each_run_and_no_absolute_path(classification_run, tmp_path, open_report):
    runs = [shutil.copytree(classification_run, tmp_path / name / "run") for name in ("first", "second")]
    for name, update in (
        ("details.json", {"validation": "other"}),
        ("summary.json", {"notes": ["Skipped 2."]}),
    ):
        (runs[1] / name).write_text(json.dumps(json.loads((runs[1] / name).read_text()) | update))
    stdout = run_cli("report", *runs).stdout
    for text in (stdout, open_report("comparison.html")):
        assert "not evaluated on the same images" in text and "second/run: Skipped 2." in text
    assert str(tmp_path.parent) not in Path("comparison.html").read_text()


def test_curves_accept_thousands_of_epochs_with_sparse_validation(run_copy):
    rows = [{"epoch": epoch, "loss": 1 / epoch} for epoch in range(1, 5001)]
    rows[0]["loss"] = float("nan")
    for row in rows[999::1000]:
        row["accuracy"] = row["epoch"] / 100
    (run_copy / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (run_copy / "metrics-control.jsonl").unlink()
    run_cli("report", run_copy)
    polylines = re.findall(r'<polyline points="([^"]*)"', (run_copy / "report.html").read_text())
    accuracy_points, loss_points = (polyline.split() for polyline in polylines)
    assert len(accuracy_points) == 5 and MAX_POINTS / 2 <= len(loss_points) <= MAX_POINTS


def test_logged_warning_is_in_every_output_without_absolute_path(distill, data, tmp_path):
    data_directory = shutil.copytree(data, tmp_path / "private directory/data")
    (data_directory / "train/red/broken.png").write_text("not an image")
    outcome = distill("--data", data_directory, "--out", tmp_path / "run", "--markdown", "job.md", *UNTRAINED)
    (note,) = [note for note in outcome.json["notes"] if "broken.png" in note]
    assert outcome.stderr.count(note) == 1
    assert all("broken.png" in Path(file).read_text() for file in ("job.md", "run/report.html"))
    for file in ("run/report.html", "run/details.json", "run/student/README.md"):
        assert str(tmp_path.parent) not in Path(file).read_text()
        assert "private" not in Path(file).read_text()


def test_no_thumbnails_omits_images(distill):
    distill(*UNTRAINED)
    assert "<img" in Path("run/report.html").read_text()
    run_cli("report", "run", "--no-thumbnails")
    assert not re.search(r"<img|base64|\.png", Path("run/report.html").read_text())


def test_report_replaces_only_unedited_report(classification_run):
    for _ in range(2):
        run_cli("report", classification_run, "--out", "out.html")
    for content in (Path("out.html").read_text().replace("<h1>", "<h1>Approved: "), "user content"):
        Path("out.html").write_text(content)
        assert "did not write" in run_cli("report", classification_run, "--out", "out.html", code=2).stderr
        assert Path("out.html").read_text() == content


def test_report_rejects_directory_without_summary():
    assert "not a finished run" in run_cli("report", ".", code=2).stderr
