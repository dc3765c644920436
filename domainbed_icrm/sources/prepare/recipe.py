"""How a dataset gets into a data folder, and the steps that `prepare` takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from domainbed_icrm.data.layout import found_near
from domainbed_icrm.errors import UserError
from domainbed_icrm.sources.generated import ABOUT, read_about
from domainbed_icrm.sources.prepare.archives import Archive, holds_all, install
from domainbed_icrm.sources.prepare.staging import check_free, publish, staging_area


@dataclass(frozen=True)
class Request:
    """The flags of `prepare`."""

    data_dir: Path
    archives: Sequence[str] = ()
    mirror: str | None = None
    generate: bool = False
    sources: Sequence[Path] = ()
    examples: int | None = None


@dataclass(frozen=True)
class Ingredient:
    """Data that a variant is made from."""

    title: str
    #: Patterns that all match in its folder.
    holds: tuple[str, ...]
    #: Where that folder may be, under a --source.
    places: tuple[str, ...]
    #: Installed when it is found nowhere, if no --source was given.
    archive: Archive | None = None

    @staticmethod
    def of(title: str, archive: Archive) -> "Ingredient":
        return Ingredient(title, archive.holds, archive.places, archive)


@dataclass(frozen=True)
class Variant:
    folder: str
    ingredients: tuple[Ingredient, ...]
    #: Called with the empty folder, the cap on examples, and the folder of each ingredient.
    make: Callable[..., None]


@dataclass(frozen=True)
class Recipe:
    archives: tuple[Archive, ...] = ()
    variant: Variant | None = None


def recipe_of(dataset_class: object) -> Recipe:
    """Its `RECIPE`, or what its `recipe()` gives where the addresses must be asked for."""
    ask = getattr(dataset_class, "recipe", None)
    return ask() if ask else getattr(dataset_class, "RECIPE", Recipe())


def prepare(name: str, recipe: Recipe, request: Request) -> None:
    variant, data_dir = recipe.variant, request.data_dir
    asked = request.generate or request.sources or request.examples
    published = all(archive.is_in(data_dir) for archive in recipe.archives)
    if variant is None:
        if asked:
            raise UserError(f"{name} cannot be generated. Leave out --generate and its options.")
        install(recipe.archives, data_dir, request.archives, request.mirror)
    elif not recipe.archives:
        # The folder may come from other code; the check that follows names what it lacks.
        if asked or not any((data_dir / variant.folder).glob("env_*")):
            _generate(variant, request)
    elif asked and published:
        raise UserError(
            f"{data_dir} holds the published {name}, which jobs would read instead of the variant. "
            "Generate it in another --data_dir."
        )
    elif asked:
        _generate(variant, request)
    elif request.archives or request.mirror or not (data_dir / variant.folder).is_dir():
        other_way = " --generate builds a variant from other data."
        install(recipe.archives, data_dir, request.archives, request.mirror, other_way)


def _generate(variant: Variant, request: Request) -> None:
    target = request.data_dir / variant.folder
    if _is_made(target, request):
        return
    folders = [_find(ingredient, request) for ingredient in variant.ingredients]
    with staging_area(request.data_dir) as staging:
        if not _is_made(target, request):
            made = staging / "made"
            made.mkdir()
            variant.make(made, request.examples, *folders)
            publish(made, target)


def _is_made(target: Path, request: Request) -> bool:
    if not (target / ABOUT).exists():
        check_free(target, ABOUT)
        return False
    if (examples := read_about(target).get("examples")) != request.examples:
        how = f"with --examples {examples}" if examples else "without --examples"
        raise UserError(f"{target} was generated {how}. Move it away, or use another --data_dir.")
    return True


def _find(ingredient: Ingredient, request: Request) -> Path:
    sources = request.sources or [request.data_dir]
    for source in sources:
        for place in (*ingredient.places, ""):
            if holds_all(source / place, ingredient.holds):
                return source / place
    if ingredient.archive and not request.sources:
        install([ingredient.archive], request.data_dir, request.archives, request.mirror)
        return request.data_dir / ingredient.archive.places[0]
    raise UserError(
        f"Expected {ingredient.title} ({', '.join(ingredient.holds)}), found "
        f"{'; '.join(found_near(source) for source in sources)}. Give its folder with --source."
    )
