"""Each recipe against `none`, at equal epochs.

python benchmarks/recipe_table.py CIFAR100_DIRECTORY [RECIPE...]

With --tune, a third of the training split is evaluated and the validation split is never read.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import call_in_subprocess, print_header, print_row, run_kdtool

from kdtool import recipe

SETTINGS = {
    "teacher.model": "vit_s",
    "teacher.size": 160,
    "student.model": "mobilenetv3",
    "student.size": 64,
    "train.epochs": 6,
    "train.batch_size": 64,  # so that the recipes differ only in their losses and views
    "train.head_rate": 1,
}


def fill_cache(recipe_names: list[str], settings: dict[str, object]) -> None:
    """Cache the teacher's signals for every recipe, so that no recipe's time depends on the order of the runs."""
    from kdtool.api.request import make_request
    from kdtool.data.dataset import load_dataset
    from kdtool.hardware.device import select_device
    from kdtool.run_directory import RunDirectory
    from kdtool.train.loader import BatchLoader
    from kdtool.train.pipeline import Pipeline
    from kdtool.train.teacher_adaptation import prepare_teacher

    requests = [make_request(name, settings, [], False) for name in recipe_names]
    dataset = load_dataset(requests[0].recipe.data)
    for request in (request for request in requests if request.teacher):
        device = select_device("auto", request.recipe.train.mixed_precision)
        pipeline = Pipeline(request.create_builder(dataset), device)
        with TemporaryDirectory() as directory:
            prepare_teacher(pipeline, RunDirectory(Path(directory)))
        model = pipeline.build_placeholder_model()
        BatchLoader(pipeline.recipe, pipeline.data, model, pipeline.teacher).prepare_inputs()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("recipes", nargs="*")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()

    # dino trains no classifier: dino_table.py measures it.
    recipe_names = args.recipes or [
        name for name in recipe.list_builtin_recipes() if "/" not in name and name != "dino"
    ]
    recipe_names = list(dict.fromkeys(["none", *recipe_names]))
    data_settings = (
        {"data.path": args.data / "train", "data.holdout": 1 / 3} if args.tune else {"data.path": args.data}
    )
    settings = SETTINGS | data_settings | recipe.parse_overrides(args.set)
    call_in_subprocess(fill_cache, recipe_names, settings)

    print_header(["recipe", "teacher", "student", "against `none`", "seconds", "peak GiB"])
    overrides = [f"{key}={value}" for key, value in (SETTINGS | data_settings).items()] + args.set
    scores = {}
    for name in recipe_names:
        with TemporaryDirectory() as out:
            run = run_kdtool(
                "distill",
                "--recipe",
                name,
                "--out",
                out,
                "--no-export",
                *(f"--set={override}" for override in overrides),
            )
        scores[name], teacher = run.result["student"]["accuracy"], run.result["teacher"]
        cells = [f"{scores[name]:.1f}", f"{scores[name] - scores['none']:+.1f}", f"{run.seconds:.0f}"]
        print_row(
            [f"`{name}`", f"{teacher['accuracy']:.1f}" if teacher else "", *cells, f"{run.peak_gib:.1f}"]
        )


if __name__ == "__main__":
    main()
