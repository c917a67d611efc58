"""`./dev images`: builds the images and the ship's offline bundle."""

from pathlib import Path

import click

from hawser.core.base.errors import HawserError
from hawser.core.base.units import format_size
from infra.release.bundle import write_bundle, write_helm_values, write_images
from infra.release.engines import Engine
from infra.release.images import BASE, INFRA, build_images


@click.command()
@click.option(
    "--base",
    default=BASE,
    help="The Debian 12 base image, if from another registry. If it cannot be pulled, debootstrap makes one.",
)
@click.option("--output", type=click.Path(file_okay=False, path_type=Path), default=INFRA.parent / "dist")
def main(base: str, output: Path) -> None:
    """Build the images and the ship's offline bundle: with Docker if its engine answers, else with buildah."""
    try:
        images = build_images(Engine.find(), base)
    except HawserError as error:
        raise click.ClickException(str(error)) from None
    output.mkdir(parents=True, exist_ok=True)
    write_images(images, output)
    write_helm_values(images, output)
    for file in (*(output / f"hawser-{name}.oci.tar" for name in images), write_bundle(images, output)):
        click.echo(f"{format_size(file.stat().st_size):>10}  {file}")


main(prog_name="./dev images")
