"""The build step that puts the start-up entry at the root of the wheel, which setup.cfg cannot express."""

from pathlib import Path

from setuptools.command.build_py import build_py

NAME = "nemo_automodel_patch.pth"
LINE = "import nemo_automodel_patch.activation.hook as hook; hook.start()\n"


class BuildWithStartupEntry(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel takes nothing from the build folder.
        root = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        Path(root, NAME).write_text(LINE)

    def get_source_files(self) -> list[str]:
        extras = [Path("CHANGELOG.md"), *Path("scripts").glob("startup_entry.py"), *Path("patches").glob("*")]
        return [*super().get_source_files(), *map(str, extras)]
