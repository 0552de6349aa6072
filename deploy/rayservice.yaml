# The sampler, at insonify-serve-svc:8000 inside the cluster. Needs KubeRay 1.6 or later and the
# secret `insonify` (docs/cluster.md). Set the image and the models.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: insonify
spec:
  serveConfigV2: |
    applications:
      - name: insonify
        import_path: insonify.serving:application
        args:
          models: [inclusion]
          gpu: false
          min_replicas: 2
          max_replicas: 16
  rayClusterConfig:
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
      - groupName: samplers
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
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
                  limits: {cpu: "4", memory: 8Gi}
