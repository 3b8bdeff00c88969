from pathlib import Path

import pytest


@pytest.mark.parametrize("recipe", ["default", "tat", "none", "cakd"])
def test_dry_run_counts_steps_and_views_without_writing(distill, recipe):
    estimate = distill("--dry-run", "--recipe", recipe).json
    assert (estimate["steps"], estimate["teacher_views"]) == (6, 0 if recipe == "none" else 2 * 24 + 12)
    assert estimate["seconds"] > 0 and not Path("run").exists()
    distill("--recipe", recipe, "--no-export", "--out", "trained")
    assert distill("--dry-run", "--recipe", recipe).json["teacher_views"] == 0
