-- name: mark_sent
-- Records each rule's last seq that is in an encoded batch (down) or in the inbox (up).
INSERT INTO flows (node, direction, rule, sent) SELECT $1, $2, * FROM unnest($3::text[], $4::bigint[])
ON CONFLICT (node, rule, direction) DO UPDATE SET sent = excluded.sent;

-- name: shore_boundary
SELECT boundary FROM shore;

-- name: unsent_heads
-- A null boundary stands for the shore's current one.
SELECT DISTINCT ON (m.rule) m.rule, head.page, head.light
FROM members m JOIN deliveries d USING (node) JOIN audiences a ON a.id = m.audience AND a.last_seq > d.checkpoint,
LATERAL (
  SELECT page, light FROM unsent u
  WHERE (u.node, u.audience) = (m.node, m.audience) AND page <= coalesce($2, (SELECT boundary FROM shore))
  ORDER BY page, light LIMIT 1
) head
WHERE m.node = $1 ORDER BY m.rule, head.page, head.light;

-- name: unsent_parts
-- The next parts in the order of their pages. It passes the limit to end with a whole page.
SELECT c.audience AS recipient_group, c.page, c.origin, c.opens, c.size_bytes, c.light, c.rule, c.assignment, c.sent
FROM members m JOIN deliveries d USING (node) JOIN audiences a ON a.id = m.audience AND a.last_seq > d.checkpoint,
LATERAL (
  SELECT audience, page, origin, opens, size_bytes, light, rule, assignment, sent FROM unsent u
  WHERE (u.node, u.audience) = (m.node, m.audience) AND page > $3 AND page <= coalesce($5, (SELECT boundary FROM shore))
  ORDER BY page FETCH FIRST $4 ROWS WITH TIES
) c
WHERE m.node = $1 AND m.rule = ANY($2) ORDER BY page FETCH FIRST $4 ROWS WITH TIES;

-- name: command_bodies
-- The bodies of the given parts, in the given order.
SELECT body FROM unnest($1::bigint[], $2::bigint[], $3::text[]) WITH ORDINALITY AS wanted (audience, page, origin, n)
JOIN commands USING (audience, page, origin) ORDER BY n;

-- name: overtaken_commands
-- The last of a rule's unfinished commands that a batch which ends at seq $3, in page $4, would overtake.
SELECT max(last_seq) AS last_seq, max(last_freeing_seq) AS last_freeing_seq FROM unfinished
WHERE node = $1 AND rule = $2 AND first_seq < $3 AND page <= $4;

-- name: current_assignments
-- For each rule, prefers an assignment that the ship's client can read, then an active one, then the latest.
SELECT DISTINCT ON (rule) rule, id, EXISTS (
  SELECT FROM assignments later JOIN awaited_assignments w ON w.assignment = later.id AND w.node = $1
  WHERE (later.node, later.rule) = ($1, a.rule) AND later.level > $3
) AS unreadable
FROM assignments a WHERE node = $1 AND rule = ANY($2)
ORDER BY rule, level <= $3 DESC, state = 'active' DESC, id DESC;

-- name: encoded_batches
SELECT id, rules, light, length(body) AS size_bytes FROM parcels WHERE node = $1 ORDER BY id;

-- name: add_encoded_batch
INSERT INTO parcels (node, rules, light, last_seq, body) VALUES ($1, $2, $3, $4, $5) RETURNING id;

-- name: batch_fragment
SELECT substring(body FROM $2::integer + 1 FOR $3::integer) FROM parcels WHERE id = $1;

-- name: count_packed
-- Adds a new batch's skipped changes to the rule's totals, and stores its compression ratio if there is one.
UPDATE flows SET merged = merged + $3, expired = expired + $4, ratio = coalesce($5, ratio)
WHERE (node, rule, direction) = ($1, $2, 'down');

-- name: lapsed_rules
-- Of the given rules, those in which some row of the ship has missed expired commands.
SELECT rule FROM unnest($2::text[]) AS wanted (rule) WHERE EXISTS (SELECT FROM lapsed l WHERE (l.node, l.rule) = ($1, wanted.rule));

-- name: lapsed
SELECT key_hash, baseline FROM lapsed WHERE (node, rule) = ($1, $2) AND key_hash = ANY($3);

-- name: put_lapsed
INSERT INTO lapsed VALUES ($1, $2, $3, $4) ON CONFLICT (node, rule, key_hash) DO UPDATE SET baseline = $4;

-- name: drop_lapsed
DELETE FROM lapsed WHERE (node, rule, key_hash) = ($1, $2, $3);
