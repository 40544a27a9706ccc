"""The site's URLs and what is at each."""

import math
import re
from dataclasses import dataclass, field
from html import escape

from demo_site import recipes

RECIPES_PER_PAGE = 10
ROBOTS_TXT = "User-agent: *\nDisallow: /stats\n"


@dataclass(frozen=True)
class Reply:
    status: int
    body: str
    content_type: str = "text/plain"
    headers: dict[str, str] = field(default_factory=dict)


NOT_FOUND = Reply(404, "Not found.\n")


def render(target: str, recipe_count: int) -> Reply:
    if target == "/robots.txt":
        return Reply(200, ROBOTS_TXT)
    if target in ("/", "/recipes"):
        return _catalogue(1, recipe_count)
    if match := re.fullmatch(r"/recipes\?page=(\d{1,9})", target):
        return _catalogue(int(match[1]), recipe_count)
    if match := re.fullmatch(r"/recipes/(\d{1,9})(/beerxml)?", target):
        number = int(match[1])
        if not 1 <= number <= recipe_count:
            return NOT_FOUND
        if match[2]:
            return Reply(200, recipes.beerxml(number), "application/xml")
        return _recipe(number)
    # Not 1xx, 204, 205 or 304, which may have no body.
    if match := re.fullmatch(r"/status/(20[0-3]|[45]\d\d)", target):
        return Reply(int(match[1]), f"Status {match[1]}, as asked.\n")
    return NOT_FOUND


def _catalogue(page: int, recipe_count: int) -> Reply:
    last = math.ceil(recipe_count / RECIPES_PER_PAGE)
    if not 1 <= page <= last:
        return NOT_FOUND
    numbers = range(1, recipe_count + 1)[(page - 1) * RECIPES_PER_PAGE : page * RECIPES_PER_PAGE]
    rows = "".join(
        f'<li><a class="recipe" href="/recipes/{n}">{escape(recipes.name(n))}</a></li>\n'
        for n in numbers
    )
    nav = f'Page {page} of <span class="page-count">{last}</span>'
    if page < last:
        nav += f' <a rel="next" href="/recipes?page={page + 1}">Next</a>'
    return _html("Recipes", f"<ul>\n{rows}</ul>\n<nav>{nav}</nav>")


def _recipe(number: int) -> Reply:
    link = f'<a class="beerxml" href="/recipes/{number}/beerxml">Export as BeerXML</a>'
    return _html(recipes.name(number), f"<p>{link}</p>")


def _html(title: str, content: str) -> Reply:
    title = escape(title)
    body = f"<!doctype html>\n<title>{title}</title>\n<h1>{title}</h1>\n{content}\n"
    return Reply(200, body, "text/html")
