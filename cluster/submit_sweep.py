"""A sweep for `ray submit`, which copies this one file to the head and runs it there.

    ray submit configs/cluster.yaml cluster/submit_sweep.py -- --panel quick

It takes the options of `passport sweep`. The head needs the package, which configs/cluster.yaml installs.
"""

import os
import sys

if __name__ == "__main__":
    # Its neighbours in a checkout must not shadow other modules.
    sys.path.pop(0)
    from passport.cli.main import main

    os.environ.setdefault("RAY_ADDRESS", "auto")  # never an embedded Ray: this is about the cluster
    main(["sweep", *sys.argv[1:]])
