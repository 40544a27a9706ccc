"""POLITE_REPORT_FILE: one HTML page on what the crawl did to each site."""
