"""Mapper chains for data in memory, and an incremental map-reduce builder for stores."""

from prefect_builders.mapreduce.builder import MapReduceBuilder
from prefect_builders.mapreduce.chain import ChainReducer, StageFailed
from prefect_builders.mapreduce.services import Consumer, Each, MapperService, ReducerService

__all__ = [
    "ChainReducer",
    "Consumer",
    "Each",
    "MapReduceBuilder",
    "MapperService",
    "ReducerService",
    "StageFailed",
]
