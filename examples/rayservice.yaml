# Tokenray on Kubernetes, with KubeRay 1.6 or later. docs/deployment.md has the steps.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: tokenray
  namespace: default
spec:
  # As cluster/serve.yaml, but listening on the pod's address, for the ClusterIP service.
  serveConfigV2: |
    proxy_location: HeadOnly
    http_options:
      host: 0.0.0.0
      port: 8000
    logging_config:
      enable_access_log: false
    controller_options:
      runtime_env:
        env_vars:
          <<: &streaming
            RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"
            RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
            RAY_SERVE_USE_GRPC_BY_DEFAULT: "1"
            RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "1073741824"
            RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.25"
            RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "2000"
            RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
            RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "1"
            RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S: "4"
            RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: serve_app.deployments.proxy:middlewares
          RAY_SERVE_USE_PACK_SCHEDULING_STRATEGY: "1"
    applications:
      - name: tokenray
        import_path: serve_app:build
        runtime_env:
          env_vars:
            <<: *streaming
            RAY_ROTATION_MAX_BYTES: "268435456"  # or the request log would grow without end
            HF_TOKEN_PATH: ~/secrets/hf_token
        args:
          api_keys_file: ~/secrets/api_keys
          limits:
            queue_s: 1800
          models:
            - source: HuggingFaceTB/SmolLM2-1.7B-Instruct
              name: smollm2
              gpu: 0.5
              autoscaling:
                min_replicas: 0
                max_replicas: 8
                downscale_delay_s: 900
      # An upgrade waits for this, and so for the models with `min_replicas`.
      - name: models-loaded
        import_path: serve_app.deployments.readiness:build
        route_prefix: null
        args: {application: tokenray}

  # After an upgrade, the old cluster's streams get `limits.drain_s`. KubeRay would give them 60 s.
  rayClusterDeletionDelaySeconds: 600

  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}

    # Keep the head off spot machines, with a nodeSelector if they have no taint.
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-gpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: &image registry.example.com/tokenray:0.1.0  # from examples/Dockerfile
              env: &env
                - {name: TOKENRAY_NODE_GPUS, value: "1"}  # of the largest worker group
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: metrics, containerPort: 8080}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "4", memory: 12Gi}
              volumeMounts: &mounts
                - {name: secrets, mountPath: /home/ray/secrets, readOnly: true}
          volumes: &volumes
            - {name: secrets, secret: {secretName: tokenray-secrets}}

    # KubeRay shows these pods as not ready, since they run no proxy. Leave their probe as it is:
    # it is what keeps clients' connections away from them.
    workerGroupSpecs:
      - groupName: gpu
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                env: *env
                resources:
                  requests: {ephemeral-storage: 50Gi}  # for the weights
                  limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
                volumeMounts: *mounts
            volumes: *volumes
