-- name: governance
SELECT governance AS revision, settings, paused, settings_version FROM nodes WHERE id = $1;

-- name: add_settings
WITH node AS (
  UPDATE nodes SET settings = $2, settings_version = settings_version + 1, governance = governance + 1
  WHERE id = $1 RETURNING settings_version
)
INSERT INTO node_settings (node, version, settings, previous, author) SELECT $1, settings_version, $2, $3, $4 FROM node
RETURNING version;

-- name: settings_versions
SELECT * FROM node_settings WHERE node = $1 AND version > $2::bigint ORDER BY version LIMIT $3;

-- name: set_paused
UPDATE nodes SET paused = $2, governance = governance + 1 WHERE id = $1 AND paused <> $2 RETURNING id;

-- name: raise_governance
UPDATE nodes SET governance = governance + 1 WHERE id = $1;

-- name: save_usage
INSERT INTO usage AS u VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (node, day, rule, epoch) DO UPDATE
SET up = greatest(u.up, $5), down = greatest(u.down, $6);

-- name: usage
-- What is not a rule's is the rest of the day's total.
WITH sums AS (
  SELECT day, node, rule, sum(up) AS up, sum(down) AS down FROM usage
  WHERE ($1::text IS NULL OR node = $1) AND day BETWEEN $3 AND $4 AND (day, node) >= ($5, $6) GROUP BY day, node, rule
), parts AS (
  SELECT day, node, rule,
    greatest(0, CASE rule WHEN '' THEN 2 * up - sum(up) OVER whole ELSE up END)::bigint AS bytes_up,
    greatest(0, CASE rule WHEN '' THEN 2 * down - sum(down) OVER whole ELSE down END)::bigint AS bytes_down
  FROM sums WINDOW whole AS (PARTITION BY day, node)
)
SELECT day, node, nullif(rule, '') AS rule, bytes_up, bytes_down FROM parts p
WHERE ($2::text IS NULL OR p.rule = $2) AND (day, node, p.rule) > ($5, $6, $7) ORDER BY day, node, p.rule LIMIT $8;

-- name: unfinished_backlogs
SELECT node, rule, sum(changes)::bigint AS pending_events, sum(change_bytes)::bigint AS pending_bytes,
  sum(size_bytes)::bigint AS queue_bytes, min(oldest_time) AS oldest_business_time, max(newest_time) AS newest_business_time,
  coalesce(sum(change_bytes) FILTER (WHERE emitted_at > now() - interval '30 seconds'), 0)::bigint / 30 AS inflow,
  coalesce(max(f.ratio), sum(length(body))::float8 / sum(size_bytes)) AS ratio
FROM (
  SELECT node, rule, changes, change_bytes, size_bytes, oldest_time, newest_time, emitted_at, body FROM unsent WHERE $3
  UNION ALL
  SELECT node, rule, changes, change_bytes, size_bytes, oldest_time, newest_time, emitted_at, body FROM unfinished WHERE NOT $3
) c LEFT JOIN (SELECT node, rule, ratio FROM flows WHERE direction = 'down') f USING (node, rule)
WHERE ($1::text IS NULL OR node = $1) AND ($2::text[] IS NULL OR rule = ANY($2)) GROUP BY node, rule;

-- name: rules_with_quotas
SELECT definition FROM published JOIN rule_versions USING (rule, version)
WHERE definition ? 'quota' AND definition->>'direction' <> 'up';

-- name: add_expiry
INSERT INTO expiries (node, rule, version, direction, "column", cutoff, keeps_deletes, dry_run, owner, actor)
VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10) RETURNING id;

-- name: expiry_orders
SELECT * FROM expiries WHERE (node, direction) = ($1, $2) AND NOT finished ORDER BY id;

-- name: count_expiry
UPDATE expiries SET through = $3, changes = $4, size_bytes = $5, finished = dry_run OR $4 = 0::bigint
WHERE (node, id) = ($1, $2) AND through IS NULL AND NOT finished RETURNING *;

-- name: finish_expiries
UPDATE expiries e SET finished = true FROM flows f
WHERE NOT finished AND (f.node, f.rule, f.direction) = (e.node, e.rule, e.direction) AND f.through >= e.through
RETURNING e.node, e.rule;

-- name: list_expiries
SELECT e.*, is_online(n.last_seen, n.token_hash, $4) AS online,
  CASE
    WHEN e.through IS NULL AND NOT finished THEN 'counting' WHEN dry_run THEN 'counted'
    WHEN finished OR f.through >= e.through THEN 'done' ELSE 'ordered'
  END AS state
FROM expiries e JOIN nodes n ON n.id = e.node
LEFT JOIN flows f ON (f.node, f.rule, f.direction) = (e.node, e.rule, e.direction)
WHERE ($1::text IS NULL OR e.node = $1) AND ($2::text IS NULL OR e.rule = $2) AND ($3::bigint[] IS NULL OR e.id = ANY($3))
  AND ($5::bigint IS NULL OR e.id < $5)
ORDER BY e.id DESC LIMIT $6;

-- name: expirable
SELECT node, a.id FROM assignments a JOIN nodes n ON n.id = a.node
WHERE wanted AND rule = $2 AND (node = $1 OR $1::text IS NULL AND NOT revoked) ORDER BY node;
