"""Every patch and private name of Scrapy, Twisted and scrapy-redis.

Each patch replaces a method of one instance, so other crawlers in the process are not affected.
"""
