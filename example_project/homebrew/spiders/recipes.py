"""Catalogue, then each recipe's page, then its BeerXML export.

Nothing here knows about delays or retries: the middlewares see to those.
"""

from collections.abc import AsyncIterator, Iterator

from scrapy import Request
from scrapy.http import Response

from homebrew import beerxml
from homebrew.items import Recipe
from homebrew.spiders.base import DemoSpider


class RecipesSpider(DemoSpider):
    name = "recipes"
    custom_settings = {
        "FEEDS": {"output/recipes.jsonl": {"format": "jsonlines", "overwrite": True}},
    }

    async def start(self) -> AsyncIterator[Request]:
        yield Request(self.url_for("/recipes"), self.parse_first_page, errback=self.on_error)

    def parse_first_page(self, response: Response) -> Iterator[Request]:
        # Asking for every page now means that one bad page cannot hide those after it.
        page_count = response.css(".page-count::text").re_first(r"\d+")
        if page_count is None:
            self.report_failure(response.url, "no page count")
            return
        for page in range(2, int(page_count) + 1):
            yield response.follow(f"?page={page}", self.parse_catalogue, errback=self.on_error)
        yield from self.parse_catalogue(response)

    def parse_catalogue(self, response: Response) -> Iterator[Request]:
        links = response.css("a.recipe::attr(href)").getall()
        yield from response.follow_all(links, self.parse_recipe, errback=self.on_error)

    def parse_recipe(self, response: Response) -> Iterator[Request]:
        link = response.css("a.beerxml::attr(href)").get()
        if link is None:
            self.report_failure(response.url, "no BeerXML link")
            return
        yield response.follow(
            link,
            self.parse_export,
            errback=self.on_error,
            cb_kwargs={"recipe_url": response.url},
            priority=1,  # Finish a recipe before starting others, so that items flow at once.
        )

    def parse_export(self, response: Response, recipe_url: str) -> Iterator[Recipe]:
        try:
            recipe = beerxml.parse_recipe(response.text, url=recipe_url)
        except ValueError as error:
            self.report_failure(response.url, str(error))
        else:
            yield recipe
