"""The command line. It parses and prints; each command imports its work only when it runs, so `--help` is quick."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import click

from aptos import __version__
from aptos.base.plugin_files import load_plugins, raised_in_plugin
from aptos.cli import adaptation, audit, calibrate, data, kaggle, prediction, reports, scoring, sweep, training
from aptos.cli.options import PATH, device_name
from aptos.cli.sections import LONG, format_sections
from aptos.utils.allocator import collect_garbage_seldom, explain_lack_of_memory, keep_freed_memory
from aptos.utils.errors import AptosError
from aptos.utils.logs import configure_logging
from aptos.utils.signals import interruptible
from aptos.utils.threads import shorten_spinning

# The commands by task, in the order of the work.
TASKS: dict[str, list[click.Command]] = {
    "Try it out": [training.demo],
    "Set up your photographs and labels": [data.init, audit.audit, data.prepare, data.preview],
    "Train models": [
        training.train,
        sweep.sweep,
        scoring.runs,
        scoring.ensemble,
        prediction.import_model,
    ],
    "Grade photographs": [
        prediction.predict,
        calibrate.calibrate,
        prediction.pseudo_label,
        prediction.export,
    ],
    "Check the results": [scoring.evaluate, adaptation.compare, reports.report, reports.explain, scoring.test],
    "Take part on Kaggle": list(kaggle.COMMANDS),
}
COMMANDS = tuple(command for commands in TASKS.values() for command in commands)
_RUN_NO_NETWORK = ("init", "audit", "prepare", "preview", "runs", "evaluate", "download", "upload")
_NEED_NO_PARTS = ("demo", "init", "audit", "runs", "download")


def _take_plugins(command: click.Command) -> None:
    """Give a command `--plugin`. The files are imported when it starts, so that `-d` can still choose the GPUs."""
    work = command.callback
    assert work is not None

    def with_plugins(plugins: tuple[Path, ...], **options: Any) -> Any:
        device_name(options.get("device"))
        load_plugins(plugins)
        return work(**options)

    text = "A Python file that registers your own crop, network, loss or other part. You can repeat the option."
    command.params.append(click.Option(["--plugin", "plugins"], type=PATH, multiple=True, metavar="FILE", help=text))
    command.callback = with_plugins


for _command in COMMANDS:
    if _command.name not in _NEED_NO_PARTS:
        _take_plugins(_command)
    if len(_command.params) > LONG:
        _command.format_options = partial(format_sections, _command)  # type: ignore[method-assign]


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Each command with the whole first sentence of its help, which click would cut at the end of the line."""
        width = max(map(len, self.commands))
        for task, commands in TASKS.items():
            with formatter.section(task):
                formatter.write_dl([(str(one.name).ljust(width), one.get_short_help_str(500)) for one in commands])

    def invoke(self, ctx: click.Context) -> Any:
        """What the user can mend becomes a message. A bug keeps its traceback."""
        try:
            with interruptible(), explain_lack_of_memory():
                return super().invoke(ctx)
        except AptosError as error:
            raise click.ClickException(str(error)) from error
        except OSError as error:  # even asking whether a path exists fails inside a folder that is not ours
            if error.filename is None or raised_in_plugin(error):
                raise
            fix = "Check the path, its permissions and the free space."
            raise click.ClickException(f"{error.filename}: {error.strerror}. {fix}") from error
        except KeyboardInterrupt as stop:
            click.echo(f"\n{str(stop) or 'Stopped.'}", err=True)
            sys.exit(130)


@click.group(
    cls=_Group,
    commands=COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="aptos")
def cli() -> None:
    """Grade diabetic retinopathy in retina photographs, and train the models that do it.

    This is research software, not a medical device. Start with `aptos demo`. To see a command's options, run
    `aptos COMMAND --help`.
    """
    configure_logging()
    shorten_spinning()
    collect_garbage_seldom()
    keep_freed_memory(huge=click.get_current_context().invoked_subcommand not in _RUN_NO_NETWORK)
