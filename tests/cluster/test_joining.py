import os

from tests.clusters import Cluster


def test_rays_advice_for_a_cluster_without_authentication_is_shown(cli, store):
    tokenless = {name: value for name, value in os.environ.items() if name != "RAY_AUTH_TOKEN"}
    with Cluster() as cluster:
        cluster.add("open", env={"RAY_AUTH_MODE": "disabled"})
        options = "--address", cluster.address, "--store", store.path
        rows = cli.json("doctor", *options, env=tokenless | {"RAY_AUTH_MODE": "token"}, code=3)
    assert "RAY_AUTH_MODE=disabled" in str(rows) and "check the address" not in str(rows)
