# The part of a RayCluster's spec that runs Tokenyard, for KubeRay 1.6.2. It has not been run. Add your worker groups,
# with the same image: see docs/deployment.md.
spec:
  rayVersion: "2.61.0"  # the image's
  authOptions: {mode: token, secretName: ray-token}  # a Secret of yours, with the key auth_token
  enableInTreeAutoscaling: true
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        shareProcessNamespace: true  # the supervisor finds its Ray node among the processes
        enableServiceLinks: false
        terminationGracePeriodSeconds: 315
        containers:
          - name: ray-head
            image: registry.example/tokenyard:0.2.0-cuda
            volumeMounts: [{name: ray-logs, mountPath: /tmp/ray}]
          - name: tokenyard
            image: registry.example/tokenyard:0.2.0-cuda
            args: [serve, Qwen/Qwen3-8B, --ray-address=auto, --host=0.0.0.0, --device=cuda, --max-workers=8]
            envFrom: [{secretRef: {name: tokenyard}}]  # TOKENYARD_SECRET and TOKENYARD_API_KEY
            env: [{name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: ray-token, key: auth_token}}}]
            volumeMounts: [{name: ray-logs, mountPath: /tmp/ray}]
        volumes: [{name: ray-logs, emptyDir: {}}]
