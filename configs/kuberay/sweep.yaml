# One sweep of the cluster in cluster.yaml. The job fails if a node could not be probed, or is degraded.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: passport-sweep
spec:
  entrypoint: passport sweep --panel standard
  clusterSelector:
    ray.io/cluster: passport
