# What cluster.yaml and examples/gcp.yaml deploy. docs/configuration.md lists every key.
proxy_location: HeadOnly  # a proxy holds streams, and a worker can vanish

http_options:
  host: 127.0.0.1  # docs/deployment.md says how to publish it, with TLS
  port: 8000

logging_config:
  enable_access_log: false

controller_options:
  runtime_env:
    env_vars:
      <<: &streaming  # as in serve_config.yaml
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
      # Serve would spread replicas over the nodes, and so keep half-empty ones alive.
      RAY_SERVE_USE_PACK_SCHEDULING_STRATEGY: "1"

applications:
  - name: tokenray
    import_path: serve_app:build
    runtime_env:
      env_vars:
        <<: *streaming
        RAY_ROTATION_MAX_BYTES: "268435456"  # or the request log would grow without end
        HF_TOKEN_PATH: ~/secrets/hf_token  # Ray shows and logs this file, so it holds only paths
    args:
      api_keys_file: ~/secrets/api_keys
      config_file: ~/tokenray/cluster/serve.yaml  # for `tokenray reload`
      limits:
        queue_s: 1800  # the first request waits for a machine, its software and the weights
      models:
        - source: HuggingFaceTB/SmolLM2-1.7B-Instruct
          name: smollm2
          gpu: 0.5
          autoscaling:
            min_replicas: 0
            max_replicas: 8
            downscale_delay_s: 900

  # `serve status` shows this as RUNNING once the models with `min_replicas` have loaded.
  - name: models-loaded
    import_path: serve_app.deployments.readiness:build
    route_prefix: null
    args: {application: tokenray}
