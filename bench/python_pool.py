"""Moves batches of blocks between kvd and a paged pool, and prints the rate as JSON."""

import argparse
import json
import random
import time

import numpy as np

import kvd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    parser.add_argument("kind", choices=["GET", "PUT"])
    parser.add_argument("memory", choices=["registered", "allocated"])
    parser.add_argument("keys", type=int, help="how many kvbench has stored, of 16 bytes each")
    parser.add_argument("pieces", type=int, help="of each block")
    parser.add_argument("batch", type=int, help="the blocks of a batch, and of the pool")
    parser.add_argument("seconds", type=float)
    arguments = parser.parse_args()

    batch = arguments.batch
    keys = [b"%016d" % number for number in range(arguments.keys)]
    with kvd.Client(arguments.address) as client:
        size = len(client.get(keys[0]) or b"")
        if not size:
            parser.error("the keys are not there; store them with kvbench first")
        if arguments.memory == "registered":
            pool = np.ones(batch * size, np.uint8)
            client.register(pool)
        else:
            pool = np.frombuffer(client.allocate(batch * size), np.uint8)  # type: ignore
        # As in an engine, each layer has its own array of pages.
        pages = kvd.Pages(list(pool.reshape(arguments.pieces, batch, -1)))
        client.get_many_into(zip(keys, (pages[page] for page in range(batch))))

        blocks = 0
        start = time.perf_counter()
        while (seconds := time.perf_counter() - start) < arguments.seconds:
            items = [(key, pages[page]) for page, key in enumerate(random.choices(keys, k=batch))]
            if arguments.kind == "PUT":
                client.put_many(items)
            elif client.get_many_into(items) != [size] * batch:
                parser.error("a key is missing, or its value has another size")
            blocks += batch
    print(json.dumps({"ops": blocks, "gb_per_s": blocks * size / seconds / 1e9}))


if __name__ == "__main__":
    main()
