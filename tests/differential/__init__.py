"""Ordinary Scrapy projects, which must get from every set-up what they get from stock Scrapy.

A row is a ``Project`` under ``@table.row``. It uses only public names and settings.
"""
