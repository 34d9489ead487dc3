# IoTDB with afterwrite beside it, a broker that gets its points, and alerts about both the plant and afterwrite.
# docs/guides/docker.md shows how to try it.
services:
  afterwrite:
    build: ../..
    image: afterwrite
    restart: unless-stopped
    # Keep it above shutdown_timeout.
    stop_grace_period: 30s
    read_only: true
    cap_drop: [ALL]
    environment:
      STATUS_TOKEN: ${STATUS_TOKEN:?set it to 20 or more characters, as the login of the status page}
    # A new IoTDB has the password root.
      IOTDB_PASSWORD: ${IOTDB_PASSWORD:-root}
    ports: ["127.0.0.1:9667:9667"]
    volumes:
      - .:/etc/afterwrite:ro
      - afterwrite:/var/lib/afterwrite
      # IoTDB's log, and its data and system folders, by which gaps are healed.
      - iotdb:/iotdb/data:ro

  iotdb:
    image: apache/iotdb:2.0.1-beta-standalone
    restart: unless-stopped
    hostname: iotdb
    # So that afterwrite starts before it and stops after it. IoTDB deletes its log as it shuts down.
    # Only `docker compose` keeps this order, so a reboot needs afterwrite-compose.service.
    depends_on:
      afterwrite: { condition: service_healthy }
    stop_grace_period: 1m
    environment:
      cn_internal_address: iotdb
      cn_seed_config_node: iotdb:10710
      dn_internal_address: iotdb
      dn_rpc_address: 0.0.0.0
      dn_seed_config_node: iotdb:10710
    # After a power cut the daemon starts both at once, so this waits for afterwrite, for about a minute at most.
    # The image takes from the environment only the keys that its file has.
    command:
      - bash
      - -c
      - |
        ready='exec 3<>/dev/tcp/afterwrite/9667 && printf "GET /readyz HTTP/1.0\r\n\r\n" >&3 && head -n 1 <&3 | grep -q " 200"'
        until timeout 2 bash -c "$$ready" 2>/dev/null || ((SECONDS >= 60)); do sleep 1; done
        printf '\nwal_async_mode_fsync_delay_in_ms=3\n' >>/iotdb/conf/iotdb-system.properties && exec entrypoint.sh all
    ports: ["127.0.0.1:6667:6667"]
    volumes: ["iotdb:/iotdb/data"]

  mosquitto:
    image: eclipse-mosquitto:2
    restart: unless-stopped
    command: [mosquitto, -c, /mosquitto-no-auth.conf]
    ports: ["127.0.0.1:1883:1883"]

  alertmanager:
    image: prom/alertmanager:v0.28.1
    restart: unless-stopped
    ports: ["127.0.0.1:9093:9093"]
    volumes: ["./alertmanager.yaml:/etc/alertmanager/alertmanager.yml:ro"]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../../charts/afterwrite/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro

volumes:
  afterwrite:
  iotdb:
