"""Batch inference on Ray Data: `python examples/ray_data.py MODEL ROWS.npy RESULTS.npy`.

The session is pickled to each worker, which compiles it for its own machine. It needs `ray[data]`.
Ray starts a local cluster, unless `RAY_ADDRESS` names another.
"""

import argparse
from typing import Any

import numpy as np
import ray

import mortise


class Predictor:
    def __init__(self, session: mortise.InferenceSession) -> None:
        self.session = session
        self.input_name = session.get_inputs()[0].name

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        outputs = self.session.run(None, {self.input_name: batch["data"]})
        return {"result": outputs[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="with one input, whose first axis is the batch")
    parser.add_argument("rows")
    parser.add_argument("results", help="where to save the first output")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=32)
    arguments = parser.parse_args()

    options = mortise.SessionOptions()
    options.intra_op_num_threads = 1  # Each worker reserves one CPU.
    session = mortise.InferenceSession(arguments.model, options)

    ray.data.DataContext.get_current().execution_options.preserve_order = True
    shards = np.array_split(np.load(arguments.rows), arguments.workers)
    results = ray.data.from_numpy(shards).map_batches(
        Predictor,
        fn_constructor_args=[session],
        batch_size=arguments.batch_size,
        compute=ray.data.ActorPoolStrategy(size=arguments.workers),
        num_cpus=1,
    )
    batches = [batch["result"] for batch in results.iter_batches(batch_size=None)]
    np.save(arguments.results, np.concatenate(batches))


if __name__ == "__main__":
    main()
