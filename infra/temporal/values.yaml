# For the release of Temporal's own Helm chart that has server 1.29.
# The secret `temporal-postgres` has the key `password`. `hawser shore init` makes the namespace.
server:
  replicaCount: 2
  config:
    logLevel: warn
    # This number cannot be changed later. Hawser's load grows with ships and conflicts, not with rows.
    numHistoryShards: 64
    persistence:
      default:
        driver: sql
        sql: &postgres
          driver: postgres12
          host: postgres
          port: 5432
          database: temporal
          user: temporal
          existingSecret: temporal-postgres
          maxConns: 10
          maxIdleConns: 10
      visibility:
        driver: sql
        sql: {<<: *postgres, database: temporal_visibility}

web:
  additionalEnv:
    # Otherwise Temporal's UI could signal and end workflows, and bypass Hawser's audit trail.
    - {name: TEMPORAL_DISABLE_WRITE_ACTIONS, value: "true"}
    - {name: TEMPORAL_DEFAULT_NAMESPACE, value: hawser}

schema:
  createDatabase: {enabled: false}

cassandra: {enabled: false}
elasticsearch: {enabled: false}
prometheus: {enabled: false}
grafana: {enabled: false}
