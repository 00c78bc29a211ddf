"""The options of `modelkiln compile` that say where trained weights are, and how their keys map to the model's."""

from dataclasses import dataclass
from typing import Annotated, Any

import typer

from modelkiln.cli.options import only_one, parse_pairs


def _option(name: str, metavar: str | None, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help, rich_help_panel="Trained weights", show_default=False)


@dataclass(frozen=True)
class CheckpointOptions:
    weights: Annotated[
        list[str] | None,
        _option(
            "--weights",
            "PATH",
            "Safetensors files or their folder, a distributed checkpoint, hf://OWNER/NAME or a manifest.",
        ),
    ] = None
    rename: Annotated[list[str] | None, _option("--rename", "OLD=NEW", "Replace the start of its keys.")] = None
    ignore: Annotated[list[str] | None, _option("--ignore", "PATTERN", "Drop the tensors with such keys.")] = None
    key_rules: Annotated[
        list[str] | None, _option("--key-rules", "FILE", "Rules that make the model's tensors from its own.")
    ] = None
    partial: Annotated[bool, _option("--partial", None, "Seed what it lacks, and ignore what is extra.")] = False
    upload: Annotated[
        bool | None, _option("--upload/--no-upload", None, "Send it to the server, for ranks that cannot see it.")
    ] = None

    def arguments(self, spec: str) -> dict[str, Any]:
        from modelkiln.checkpoints.hub import is_hub_name
        from modelkiln.checkpoints.model_folders import is_folder_spec

        given = [name for name, value in vars(self).items() if value]
        if given and not self.weights and not (is_hub_name(spec) or is_folder_spec(spec)):
            raise typer.BadParameter("it needs --weights", param_hint=f"--{given[0].replace('_', '-')}")
        renames = parse_pairs("--rename", "OLD=NEW", self.rename, may_be_blank=True)
        for old in renames:
            rules = [rule for rule in self.rename or () if rule.partition("=")[0].strip() == old]
            only_one("--rename", rules, "a prefix can have only one new name")
        weights = list(dict.fromkeys(self.weights or ()))
        return {
            "weights": weights[0] if len(weights) == 1 else weights or None,
            "renames": renames,
            "ignore": self.ignore,
            "key_rules": only_one("--key-rules", self.key_rules, "put all the rules in one file"),
            "partial": self.partial,
            "upload": self.upload,
        }
