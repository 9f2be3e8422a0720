"""The command line. It parses and prints; each command imports its work only when it runs, so `--help` is quick."""

import signal
import sys
from typing import Any

import click

from aptos import __version__
from aptos.cli import adaptation, audit, data, kaggle, prediction, reports, scoring, training
from aptos.utils.errors import AptosError
from aptos.utils.logs import configure_logging

COMMANDS = (
    *(training.demo, data.init, audit.audit, data.prepare, data.preview, training.train, scoring.runs),
    *(prediction.predict, scoring.evaluate, adaptation.compare, scoring.ensemble, prediction.pseudo_label),
    *(reports.report, reports.explain, prediction.export, scoring.test),
    *kaggle.COMMANDS,
)


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in the order of the work

    def invoke(self, ctx: click.Context) -> Any:
        """What the user can mend becomes a message. A bug keeps its traceback."""
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it also cleans up
        try:
            return super().invoke(ctx)
        except AptosError as error:
            raise click.ClickException(str(error)) from error
        except OSError as error:  # even asking whether a path exists fails inside a folder that is not ours
            if error.filename is None:
                raise
            fix = "Check the path, its permissions and the free space."
            raise click.ClickException(f"{error.filename}: {error.strerror}. {fix}") from error
        except KeyboardInterrupt as stop:
            click.echo(f"\n{str(stop) or 'Stopped.'}", err=True)
            sys.exit(130)
        finally:
            signal.signal(signal.SIGTERM, before)


@click.group(
    cls=_Group,
    commands=COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="aptos")
def cli() -> None:
    """Diabetic-retinopathy grades (0 to 4) from retina photographs.

    Research software, not a medical device. Start with `aptos demo`.
    """
    configure_logging()
