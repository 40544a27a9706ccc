"""Invented recipes, each a function of its number alone. Do not brew them."""

import random
from xml.etree.ElementTree import Element, SubElement, indent, tostring

MOODS = ["Patient", "Quiet", "Unhurried", "Gentle", "Steady", "Drowsy", "Courteous", "Mellow"]
ANIMALS = ["Heron", "Tortoise", "Badger", "Otter", "Snail", "Owl", "Dormouse", "Newt", "Moth"]
# Name, category, type, base malt.
STYLES = [
    ("Pale Ale", "Hoppy Ale", "Ale", "Pale Malt"),
    ("Porter", "Dark Ale", "Ale", "Mild Malt"),
    ("Stout", "Dark Ale", "Ale", "Pale Malt"),
    ("Kölsch", "Pale Hybrid", "Ale", "Pilsner Malt"),
    ("Märzen", "Amber Lager", "Lager", "Vienna Malt"),
    ("Pilsner", "Pale Lager", "Lager", "Pilsner Malt"),
    ("Saison", "Farmhouse Ale", "Ale", "Pilsner Malt"),
]
# Name, type, colour in degrees Lovibond.
SPECIALITIES = [
    ("Crystal Malt", "Grain", 60),
    ("Munich Malt", "Grain", 9),
    ("Chocolate Malt", "Grain", 350),
    ("Flaked Oats", "Adjunct", 1),
    ("Brown Sugar", "Sugar", 15),
]
# Name, % alpha acid.
HOPS = [("Fen Gold", 4.5), ("Ridgeway", 7.0), ("Comet Tail", 12.5), ("Old Trellis", 3.5)]
YEASTS = {"Ale": ["Hearth Ale", "Hayloft Ale"], "Lager": ["Ice Cave Lager", "Deep Cellar Lager"]}
# Name, type, use.
MISCS = [
    ("Irish Moss", "Fining", "Boil"),
    ("Gypsum", "Water Agent", "Mash"),
    ("Orange Peel & Coriander", "Spice", "Boil"),
]


def name(number: int) -> str:
    # The three lengths share no factor, so names repeat only after 8 * 9 * 7 recipes.
    mood, animal = MOODS[number % len(MOODS)], ANIMALS[number % len(ANIMALS)]
    return f"{mood} {animal} {STYLES[number % len(STYLES)][0]}"


def beerxml(number: int) -> str:
    """The recipe in BeerXML's elements and units (kilograms, litres, minutes)."""
    rng = random.Random(number)
    style, category, kind, base_malt = STYLES[number % len(STYLES)]
    litres = rng.choice([10, 20, 25])

    root = Element("RECIPES")
    recipe = _record(root, "RECIPE", name=name(number), batch_size=litres, boil_time=60)
    _record(recipe, "STYLE", name=style, category=category, type=kind)

    group = SubElement(recipe, "FERMENTABLES")
    kilos = litres * rng.uniform(0.17, 0.25)
    _record(group, "FERMENTABLE", name=base_malt, type="Grain", amount=kilos, color=3)
    for malt, malt_type, color in rng.sample(SPECIALITIES, rng.randint(1, 3)):
        amount = kilos * rng.uniform(0.02, 0.1)
        _record(group, "FERMENTABLE", name=malt, type=malt_type, amount=amount, color=color)

    group = SubElement(recipe, "HOPS")
    for minutes in [60, 15, 5][: rng.randint(1, 3)]:
        hop, alpha = rng.choice(HOPS)
        amount = litres * rng.uniform(0.0005, 0.002)
        _record(group, "HOP", name=hop, alpha=alpha, amount=amount, use="Boil", time=minutes)

    group = SubElement(recipe, "YEASTS")
    yeast = rng.choice(YEASTS[kind])
    _record(group, "YEAST", name=yeast, type=kind, form="Dry", attenuation=rng.randint(70, 82))

    group = SubElement(recipe, "MISCS")
    for misc, misc_type, use in rng.sample(MISCS, rng.randint(0, 2)):
        _record(group, "MISC", name=misc, type=misc_type, use=use, time=rng.choice([5, 10, 15]))

    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'


def _record(parent: Element, tag: str, **fields: str | float) -> Element:
    record = SubElement(parent, tag)
    for key, value in {**fields, "version": 1}.items():
        SubElement(record, key.upper()).text = value if isinstance(value, str) else f"{value:.3g}"
    return record
