"""Pure functions of (rule, state, event, now): no Scrapy, no I/O, no clock."""
