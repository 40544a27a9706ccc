"""An ordinary Scrapy project that collects beer recipes, politely."""
