"""Draws one situation from a kind of mishap and a seed, crawls it, and applies the laws."""

from __future__ import annotations

from dataclasses import dataclass
from random import Random

from benchmarks.harness.crawl import Settings
from benchmarks.twins import laws
from benchmarks.twins.crawl import Record, crawl
from benchmarks.twins.world import Job, Mishap


@dataclass
class Trial:
    job: Job
    mishap: Mishap
    stock: Record  # empty if no law needs it
    ours: Record

    @property
    def broken(self) -> dict[str, str]:
        return laws.broken(self.job, self.mishap, self.stock, self.ours)

    @property
    def time_over_allowed(self) -> float:
        return self.ours.seconds / laws.allowed_seconds(self.job, self.mishap, self.ours)

    def __str__(self) -> str:
        job = self.job
        site = f"{job.shape} of {job.pages} at {job.latency} s (spread {job.spread})"
        crawler = f"{job.set_up} at {job.settings['CONCURRENT_REQUESTS']}"
        return f"{site}, {crawler}, {self.mishap.told}: {self.broken}"


def draw_job(kind: type[Mishap], seed: int) -> tuple[Job, Random]:
    """The job, and the generator from which the mishap draws its details."""
    random = Random(f"{kind.__name__} {seed}")
    while (job := Job.draw(random)).shape not in kind.shapes:
        pass
    return job, random


async def try_out(kind: type[Mishap], seed: int, settings: Settings | None = None) -> Trial:
    """It needs a virtual machine, and either reactor. The *settings* are for our twin alone."""
    job, random = draw_job(kind, seed)
    clean = await crawl(job, Mishap(job, Random(0), 0), "stock", {})
    mishap = kind(job, random, clean.seconds)
    ours = await crawl(job, mishap, job.set_up, settings or {})
    stock = await crawl(job, mishap, "stock", {}) if laws.needs_stock(mishap, ours) else Record()
    return Trial(job, mishap, stock, ours)
