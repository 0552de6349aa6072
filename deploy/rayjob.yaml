# One command on a cluster of its own, which grows and shrinks with the work. Needs KubeRay 1.6
# or later and the secret `insonify` (docs/cluster.md). Set the image and the entrypoint.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: insonify-generate
spec:
  entrypoint: insonify generate scattering -n 100000 -o s3://insonify/datasets/scattering
  shutdownAfterJobFinishes: true
  # If the head is lost, the command runs again on a new cluster: generate and train resume.
  backoffLimit: 3
  submissionMode: HTTPMode
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          securityContext: &user
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray-head
              image: &image registry.example.org/insonify:0.1.0
              envFrom: &environment
                - secretRef: {name: insonify}
              securityContext: &confined
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: workers
        replicas: 2
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            securityContext: *user
            containers:
              - name: ray-worker
                image: *image
                envFrom: *environment
                securityContext: *confined
                resources:
                  # To train on GPUs, add nvidia.com/gpu here.
                  limits: {cpu: "8", memory: 16Gi}
