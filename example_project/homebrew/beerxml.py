"""BeerXML in, items out."""

from parsel import Selector

from homebrew.items import Fermentable, Hop, Misc, Recipe, Style, Yeast


def parse_recipe(xml: str, *, url: str) -> Recipe:
    """Read an export's first recipe. Raises ValueError if a field is missing or malformed."""
    recipe = Selector(xml, type="xml").xpath("/RECIPES/RECIPE")
    if not recipe:
        raise ValueError("not a BeerXML recipe")
    node = recipe[0]
    return Recipe(
        url=url,
        name=_text(node, "NAME"),
        batch_litres=_number(node, "BATCH_SIZE"),
        boil_minutes=_number(node, "BOIL_TIME"),
        style=Style(
            name=_text(node, "STYLE/NAME"),
            category=_text(node, "STYLE/CATEGORY"),
            type=_text(node, "STYLE/TYPE"),
        ),
        fermentables=[_fermentable(each) for each in node.xpath("FERMENTABLES/FERMENTABLE")],
        hops=[_hop(each) for each in node.xpath("HOPS/HOP")],
        yeasts=[_yeast(each) for each in node.xpath("YEASTS/YEAST")],
        miscs=[_misc(each) for each in node.xpath("MISCS/MISC")],
    )


def _fermentable(node: Selector) -> Fermentable:
    return Fermentable(
        name=_text(node, "NAME"),
        type=_text(node, "TYPE"),
        amount_kg=_number(node, "AMOUNT"),
        color_lovibond=_number(node, "COLOR"),
    )


def _hop(node: Selector) -> Hop:
    return Hop(
        name=_text(node, "NAME"),
        alpha_percent=_number(node, "ALPHA"),
        amount_kg=_number(node, "AMOUNT"),
        use=_text(node, "USE"),
        minutes=_number(node, "TIME"),
    )


def _yeast(node: Selector) -> Yeast:
    return Yeast(
        name=_text(node, "NAME"),
        type=_text(node, "TYPE"),
        form=_text(node, "FORM"),
        attenuation_percent=_number(node, "ATTENUATION"),
    )


def _misc(node: Selector) -> Misc:
    return Misc(
        name=_text(node, "NAME"),
        type=_text(node, "TYPE"),
        use=_text(node, "USE"),
        minutes=_number(node, "TIME"),
    )


def _text(node: Selector, path: str) -> str:
    text = node.xpath(f"{path}/text()").get("").strip()
    if not text:
        raise ValueError(f"{node.root.tag} has no {path}")
    return text


def _number(node: Selector, path: str) -> float:
    return float(_text(node, path))
