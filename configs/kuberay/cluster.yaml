# A cluster whose passports outlive it, in S3. It needs KubeRay 1.5.1 or later.
# Set the image, the store and the region, then:
#
#   kubectl create secret generic passport-s3 --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
#   kubectl apply -f configs/kuberay/cluster.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: passport
data:
  PASSPORT_STORE: s3://my-bucket/passports
  AWS_REGION: us-east-1
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: passport
spec:
  rayVersion: "2.61.0"  # the image's
  # KubeRay makes a token, keeps it in a Secret with the cluster's name, and gives it to Ray's containers.
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
    template:
      spec:
        containers:
          - name: ray-head
            image: &image ray-passport:latest
            envFrom: &store
              - configMapRef: {name: passport}
              - secretRef: {name: passport-s3}
            resources:
              limits: {cpu: 2, memory: 8Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 0  # a sweep measures only the pods that are up, and starts none
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          initContainers:
            # It fails, and holds the pod back, while one of the pod's devices is wrong or degraded.
            - name: passport-check
              image: *image
              command: [passport, check]
              envFrom: *store
              # A pod's own name changes with each pod, and its CPU's history would end with it.
              env: &host
                - name: PASSPORT_NODE_NAME
                  valueFrom:
                    fieldRef: {fieldPath: spec.nodeName}
              resources: &devices
                limits: {cpu: 8, memory: 32Gi, nvidia.com/gpu: 1}
          containers:
            - name: ray-worker
              image: *image
              env: *host
              resources: *devices
