-- name: rule_metrics
SELECT rule, direction, sum(pending)::bigint AS pending_events, coalesce(sum(applied), 0)::bigint AS applied,
  coalesce(sum(rejected), 0)::bigint AS rejected, coalesce(sum(conflicted), 0)::bigint AS conflicted,
  coalesce(sum(merged), 0)::bigint AS merged, coalesce(sum(expired), 0)::bigint AS expired,
  extract(epoch FROM max(last_applied_at))::float8 AS last_applied, max(through) AS checkpoint
FROM flow_counts LEFT JOIN flows USING (node, rule, direction) GROUP BY rule, direction;

-- name: rule_latencies
SELECT rule, direction, percentile_disc(0.95) WITHIN GROUP (ORDER BY ms) / 1000.0::float8
FROM flows, unnest(latencies_ms[:20]) ms WHERE last_applied_at > now() - interval '5 minutes' GROUP BY rule, direction;

-- name: rule_retries
SELECT substr(name, length($1) + 1), sum(retries)::bigint FROM streams WHERE starts_with(name, $1) GROUP BY name;

-- name: rule_rollouts
SELECT rule, p.version, count(*) FILTER (WHERE r.state <> 'active')
FROM published p LEFT JOIN rollouts r USING (rule) GROUP BY rule, p.version;

-- name: rule_conflicts
SELECT rule, count(*) FROM conflicts WHERE closed_at IS NULL GROUP BY rule;

-- name: node_metrics
SELECT n.id, is_online(n.last_seen, n.token_hash, $1)::int AS online,
  extract(epoch FROM last_seen)::float8 AS last_seen, coalesce((report->'checkpoint')::bigint, 0) AS checkpoint,
  d.checkpoint AS delivery_checkpoint,
  coalesce((report->'retries')::bigint, 0) + (SELECT coalesce(sum(retries), 0)::bigint FROM streams WHERE node = n.id) AS retries
FROM nodes n JOIN deliveries d ON d.node = n.id WHERE NOT revoked;

-- name: node_backlogs
SELECT node, direction, sum(pending)::bigint FROM flow_counts GROUP BY node, direction;

-- name: alert_counts
SELECT kind, coalesce(rule, ''), count(*) FROM alerts WHERE cleared_at IS NULL GROUP BY kind, rule;

-- name: shore_metrics
SELECT (SELECT extract(epoch FROM now() - at)::float8 FROM turns WHERE name = 'alerts') AS review_age,
  (SELECT extract(epoch FROM min(expires_at))::float8 FROM certificates) AS certificate_expiry,
  (SELECT count(*) FROM alerts WHERE tell_at IS NOT NULL AND tries > 1) AS undelivered;
