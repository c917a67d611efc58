-- name: fleet
SELECT n.id, n.attributes, n.paused, n.revoked, n.last_seen, n.token_hash IS NOT NULL AS enrolled, now() AS now,
  is_online(n.last_seen, n.token_hash, $1) AS online,
  coalesce(a.kinds, '{}') AS kinds, coalesce(a.count, 0) AS alerts, coalesce(c.count, 0) AS awaiting
FROM nodes n
LEFT JOIN (SELECT node, array_agg(DISTINCT kind) AS kinds, count(*) FROM alerts WHERE cleared_at IS NULL GROUP BY node) a
  ON a.node = n.id
LEFT JOIN (SELECT node, count(*) FROM conflicts WHERE state = 'AWAITING_MANUAL' GROUP BY node) c ON c.node = n.id
WHERE NOT n.retired ORDER BY n.id;

-- name: gravest_alerts
SELECT * FROM (
  SELECT kind, node, rule, message, row_number() OVER (PARTITION BY node ORDER BY array_position($2, kind), id) AS rank
  FROM alerts WHERE cleared_at IS NULL AND (node IS NULL OR node = ANY($1))
) ranked WHERE rank <= $3 OR node IS NULL AND rank <= 50 ORDER BY rank;

-- name: pending_of_nodes
SELECT node, direction, sum(pending)::bigint FROM flow_counts WHERE node = ANY($1) GROUP BY node, direction;

-- name: since_review
SELECT now() - at FROM turns WHERE name = 'alerts';

-- name: take_turn
-- Gives a row to one worker in each period.
UPDATE turns t SET at = now() FROM (SELECT at FROM turns WHERE name = $1 FOR UPDATE SKIP LOCKED) last
WHERE t.name = $1 AND last.at NOT BETWEEN now() - $2::interval AND now() + interval '1 minute' RETURNING last.at, t.at;

-- name: add_samples
INSERT INTO samples
SELECT node, now(), direction, now() + $2::interval, pending, finished, latency_ms
FROM (SELECT node, direction, sum(pending) AS pending, sum(finished) AS finished FROM flow_counts GROUP BY 1, 2) counts
LEFT JOIN (
  SELECT node, direction, percentile_disc(0.95) WITHIN GROUP (ORDER BY ms) AS latency_ms
  FROM flows, unnest(latencies_ms[:20]) ms WHERE revision > (SELECT revision FROM turns WHERE name = 'samples')
    AND last_applied_at > $1::timestamptz - interval '1 minute'
  GROUP BY 1, 2
) latencies USING (node, direction);

-- name: drop_samples
WITH seen AS (UPDATE turns SET revision = (SELECT coalesce(max(revision), 0) FROM flows) WHERE name = 'samples')
DELETE FROM samples WHERE kept_until < now();

-- name: samples
-- A new epoch counts afresh, and gives no rate.
SELECT at, direction, pending AS pending_events, latency_ms / 1000.0 AS latency_p95,
  CASE WHEN finished >= lag(finished) OVER way
    THEN (finished - lag(finished) OVER way) / extract(epoch FROM at - lag(at) OVER way)
  END AS changes_per_second
FROM samples WHERE node = $1 AND at > now() - $2::interval AND kept_until - at >= $3::interval
WINDOW way AS (PARTITION BY direction ORDER BY at) ORDER BY at;

-- name: row_ships
-- The ship has acknowledged the rule's commands up to `received`.
SELECT n.id AS node, (hashtext(n.id) & 2147483647) % $3 AS shard,
  CASE WHEN EXISTS (SELECT FROM parcels p WHERE p.node = n.id AND $1 = ANY(rules))
    THEN coalesce(f.through, 0) ELSE coalesce(f.sent, 0)
  END AS received
FROM nodes n LEFT JOIN flows f ON (f.node, f.rule, f.direction) = (n.id, $1, 'down') WHERE n.id = ANY($2);

-- name: inbox_of_rule
-- Newest first, and with no body past the limit.
SELECT i.node, i.epoch, f.through, CASE WHEN sum(size_bytes) OVER newest <= $4 THEN body END AS body
FROM flows f JOIN inbox i ON i.node = f.node AND stream IN ('main', $3)
WHERE (f.rule, f.direction) = ($1, 'up') AND f.sent > f.through AND ($2::text IS NULL OR f.node = $2)
WINDOW newest AS (ORDER BY i.node, stream DESC, first_turn DESC) ORDER BY i.node, stream DESC, first_turn DESC;

-- name: unseen_backlogs
-- The ships that send under this rule, and have a backlog or may have one that they could not report.
SELECT DISTINCT a.node FROM assignments a JOIN rule_versions v USING (rule, version) JOIN nodes n ON n.id = a.node
LEFT JOIN flow_counts c ON (c.node, c.rule, c.direction) = (a.node, $1, 'up')
WHERE a.rule = $1 AND ($2::text IS NULL OR a.node = $2) AND v.definition->>'direction' <> 'down'
  AND (c.pending > 0 OR a.state <> 'ended' AND (
    a.state <> 'active' OR a.blocked IS NOT NULL OR n.token_hash IS NULL OR n.last_seen < now() - $3::interval
    OR n.report->'capture'->>'state' <> 'streaming'
  ));
