-- name: add_results
INSERT INTO results
  (node, epoch, rule, assignment, first_seq, last_seq, applied, rejected, key_hashes, receipts, finished_at)
VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11);

-- name: add_rejections
INSERT INTO rejections SELECT $1, $2, seq, $3, reason FROM unnest($4::bigint[], $5::text[]) AS r (seq, reason);

-- name: count_in_flow
INSERT INTO flows AS f (node, rule, applied, rejected, last_applied_at, last_rejection, latencies_ms)
VALUES ($1, $2, $3, $4, $5, $6, $7)
ON CONFLICT (node, rule) DO UPDATE SET
  applied = f.applied + excluded.applied,
  rejected = f.rejected + excluded.rejected,
  last_applied_at = coalesce(excluded.last_applied_at, f.last_applied_at),
  last_rejection = coalesce(excluded.last_rejection, f.last_rejection),
  latencies_ms = (excluded.latencies_ms || f.latencies_ms)[1:200];

-- name: find_results
SELECT id, node, epoch, assignment, receipts, finished_at,
  (SELECT jsonb_object_agg(seq, reason) FROM rejections x
   WHERE r.rejected > 0 AND (x.node, x.epoch) = (r.node, r.epoch) AND x.seq BETWEEN r.first_seq AND r.last_seq
  ) AS reasons
FROM results r
WHERE id <= $1
  AND ($2::text IS NULL OR rule = $2)
  AND ($3::text IS NULL OR node = $3)
  AND ($4::integer IS NULL OR key_hashes @> ARRAY[$4])
  AND ($5::text IS NULL OR $5 = 'APPLIED' AND applied > 0 OR $5 = 'REJECTED' AND rejected > 0)
  AND ($6::integer IS NULL OR epoch = $6 AND last_seq >= $7 AND first_seq <= $7)
ORDER BY id DESC LIMIT 20;

-- name: node_statuses
SELECT n.id, n.attributes, n.epoch, n.revoked, n.rotate, n.last_seen, n.report, n.reported_at,
  n.token_hash IS NOT NULL AS enrolled,
  EXISTS (
    SELECT FROM assignments a WHERE a.node = n.id AND a.state = CASE WHEN wanted THEN 'waiting' ELSE 'active' END
      AND (wanted OR NOT EXISTS (SELECT FROM assignments w WHERE (w.node, w.rule) = (a.node, a.rule) AND w.wanted))
  ) AS rules_pending,
  coalesce(n.last_seen > now() - $2::interval, false) AND n.token_hash IS NOT NULL AS online,
  coalesce(c.received, 0) AS received, coalesce(c.checkpoint, 0) AS checkpoint, now() AS now
FROM nodes n LEFT JOIN checkpoints c ON (c.node, c.epoch) = (n.id, n.epoch)
WHERE $1::text IS NULL OR n.id = $1 ORDER BY n.id;

-- name: flow_statuses
-- A retired rule shows for as long as it has changes without a result.
SELECT DISTINCT ON (a.node, a.rule) a.node, a.rule, a.version, a.state, a.blocked,
  v.definition->>'direction' AS direction, v.definition->>'priority' AS priority,
  (SELECT problems FROM assignments w WHERE (w.node, w.rule) = (a.node, a.rule) AND w.wanted) AS problems,
  greatest(0, f.captured - f.applied - f.rejected) AS pending_events, coalesce(f.change_bytes, 0) AS change_bytes,
  coalesce(f.applied, 0) AS applied, coalesce(f.rejected, 0) AS rejected, f.last_applied_at, f.last_rejection,
  (SELECT percentile_disc(0.95) WITHIN GROUP (ORDER BY ms) FROM unnest(f.latencies_ms) ms) AS latency_ms,
  coalesce(main.retries, 0) + coalesce(own.retries, 0) AS retries,
  coalesce(own.last_error, main.last_error) AS last_error,
  CASE WHEN own.failures > 0 THEN own.last_error WHEN main.failures > 0 THEN main.last_error END AS failure
FROM assignments a
JOIN nodes n ON n.id = a.node
JOIN rule_versions v ON (v.rule, v.version) = (a.rule, a.version)
LEFT JOIN flows f ON (f.node, f.rule) = (a.node, a.rule)
LEFT JOIN streams main ON (main.node, main.epoch, main.name) = (n.id, n.epoch, 'main')
LEFT JOIN streams own ON (own.node, own.epoch, own.name) = (n.id, n.epoch, 'held:' || a.rule)
WHERE ($1::text IS NULL OR a.node = $1) AND (a.state <> 'ended' OR f.captured > f.applied + f.rejected)
ORDER BY a.node, a.rule, a.state = 'active' DESC, a.id DESC;
