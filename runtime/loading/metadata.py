"""What a model says about itself."""

from dataclasses import dataclass


@dataclass
class Metadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]
