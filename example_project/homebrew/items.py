"""What a recipe is made of."""

from dataclasses import dataclass


@dataclass
class Style:
    name: str
    category: str
    type: str


@dataclass
class Fermentable:
    name: str
    type: str
    amount_kg: float
    color_lovibond: float


@dataclass
class Hop:
    name: str
    alpha_percent: float
    amount_kg: float
    use: str
    minutes: float


@dataclass
class Yeast:
    name: str
    type: str
    form: str
    attenuation_percent: float


@dataclass
class Misc:
    name: str
    type: str
    use: str
    minutes: float


@dataclass
class Recipe:
    url: str
    name: str
    batch_litres: float
    boil_minutes: float
    style: Style
    fermentables: list[Fermentable]
    hops: list[Hop]
    yeasts: list[Yeast]
    miscs: list[Misc]
