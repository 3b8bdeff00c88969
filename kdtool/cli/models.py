from kdtool.cli.options import Json
from kdtool.cli.runner import run_command


def command(as_json: Json = False) -> None:
    """List the model aliases, with their size and cost."""
    from kdtool.report.tables import format_aliases
    from kdtool.results import Aliases

    def list_aliases() -> Aliases:
        from kdtool.api.models import models

        return models()

    run_command(list_aliases, format_aliases, as_json)
