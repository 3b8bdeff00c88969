"""Run the documentation's examples against the current code."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main
import yaml

from kdtool import recipe
from kdtool.cli import app
from kdtool.methods.registry import resolve_methods
from kdtool.models.source import ALIASES

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page.read_text() for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def find_code_blocks(language, text):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.mark.parametrize(
    "line",
    re.findall(
        r"kdtool ((?:distill|eval|export|bench|predict|report|recipes)\b[^>\n]*)",
        "".join(find_code_blocks("sh", "".join(PAGES.values()))),
    ),
)
def test_documented_command_parses(line):
    name, *arguments = shlex.split(line)
    context = typer.main.get_command(app).commands[name].make_context(name, list(arguments))
    assert not context.args  # no extra arguments; an unknown option raises in `make_context`


def test_example_recipe_and_method_train(distill):
    Path("example.yaml").write_text(find_code_blocks("yaml", PAGES["recipes.md"])[0])
    Path("my_methods.py").write_text(find_code_blocks("python", PAGES["architecture.md"])[0])
    assert [method.name for method in resolve_methods(recipe.load_recipe("example.yaml"))] == ["kd", "tat"]
    distill("--recipe", "example.yaml", "--method", "my_methods:Regress", "--no-export")
    assert "my_methods:Regress.huber" in Path("run/metrics.jsonl").read_text()


def test_every_recipe_and_alias_is_documented():
    assert all(f"`{name}`" in PAGES["recipes.md"] for name in recipe.list_builtin_recipes())
    assert all(f"`{name}`" in PAGES["models.md"] for name in ALIASES)


def test_relative_links_and_anchors_resolve():
    for name, text in PAGES.items():
        directory = ROOT if name == "README.md" else ROOT / "docs"
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            page = directory / (target or name)
            headings = re.findall(r"^#+ (.*)", page.read_text(), re.M) if anchor else []
            assert page.exists(), (name, target)
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_ci_workflow_runs_without_training_dependencies(classification_run, data):
    steps = yaml.safe_load(find_code_blocks("yaml", PAGES["ci.md"])[0])["jobs"]["gates"]["steps"]
    assert steps[-2]["run"].splitlines()[0] in PAGES["deployment.md"]
    for library in ("torch", "timm", "safetensors", "jinja2", "huggingface_hub", "onnxscript"):
        Path(f"{library}.py").write_text("raise SystemExit('not installed')")
    shutil.copy(classification_run / "student.onnx", "model.onnx")
    Path("images").symlink_to(data)
    setup_script = (
        "git init -q && git add model.onnx && git -c user.name=a -c user.email=a@b commit -qm a\n"
        "git update-ref refs/remotes/origin/main HEAD\n"
        # The latency gate depends on the machine's load, so its exit code is ignored.
        f'kdtool() {{ {shlex.quote(sys.executable)} -m kdtool "$@" || [ $? = 3 -a $1 = bench ]; }}\n'
    )
    script, environment = setup_script + steps[-1]["run"], {"GITHUB_STEP_SUMMARY": "summary.md"}
    subprocess.run(["bash", "-ec", script], env=os.environ | environment, check=True)
    assert "Drop: 0.00" in Path("summary.md").read_text() and "p50" in Path("summary.md").read_text()


def test_python_example_runs(models, data, capsys):
    code = find_code_blocks("python", PAGES["ci.md"])[0].replace("size=128", "size=32")
    for name, replacement in {
        "vit_b": models["vit"],
        "mobilenetv3": models["small_cnn"],
        "flowers": data,
    }.items():
        code = code.replace(f'"{name}"', repr(str(replacement)))
    exec(code, {})
    assert capsys.readouterr().out.split()[-2] == "100.0"
