"""A recipe site on loopback that slows under load and refuses a client in a hurry.

It needs only the standard library, and knows nothing of the crawler.
"""

from demo_site.server import DemoServer
from demo_site.site import Options

__all__ = ["DemoServer", "Options"]
