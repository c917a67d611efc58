-- name: lock_stream
SELECT received, settled FROM streams WHERE (node, epoch, name) = ($1, $2, $3) FOR UPDATE;

-- name: store_batch
WITH stored AS (INSERT INTO inbox VALUES ($1, $2, $3, $4, $5, $6, $7, $8))
INSERT INTO streams (node, epoch, name, received) VALUES ($1, $2, $3, $5)
ON CONFLICT (node, epoch, name) DO UPDATE SET received = $5;

-- name: received_marks
SELECT rule, sent FROM flows WHERE node = $1 AND direction = 'up';

-- name: mark_sent
INSERT INTO flows (node, direction, rule, sent) SELECT $1, $2, * FROM unnest($3::text[], $4::bigint[])
ON CONFLICT (node, rule, direction) DO UPDATE SET sent = excluded.sent;

-- name: mark_overtaken
INSERT INTO flows AS f (node, direction, rule, overtaken_assignment, overtaken_seq, freeing_seq) VALUES ($1, 'up', $2, $3, $4, $5)
ON CONFLICT (node, rule, direction) DO UPDATE SET overtaken_assignment = $3,
  overtaken_seq = greatest(f.overtaken_seq, $4), freeing_seq = greatest(f.freeing_seq, $5);

-- name: store_piece
INSERT INTO pieces AS p VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT (node, seq, crc, "offset") DO UPDATE
SET body = excluded.body, needs = excluded.needs WHERE length(p.body) <= length(excluded.body);

-- name: piece_spans
SELECT "offset", length(body) FROM pieces WHERE (node, seq, crc) = ($1, $2, $3) ORDER BY "offset";

-- name: take_pieces
DELETE FROM pieces WHERE (node, seq, crc) = ($1, $2, $3) RETURNING "offset", body;

-- name: waiting_parcels
SELECT seq, crc, needs FROM pieces WHERE node = $1 AND needs IS NOT NULL ORDER BY seq;

-- name: count_pieces
-- After dropping those that came again, late.
WITH late AS (
  DELETE FROM pieces p USING flows f WHERE p.node = $1 AND (f.node, f.rule, f.direction) = ($1, p.rule, 'up') AND p.seq <= f.sent
)
SELECT count(DISTINCT seq) AS parcels, coalesce(sum(length(body) + 100), 0) AS size_bytes FROM pieces WHERE node = $1;

-- name: batches_beyond
SELECT last_turn, size_bytes FROM inbox
WHERE (node, epoch, stream) = ($1, $2, $3) AND last_turn > $4 AND last_turn <= $5 ORDER BY first_turn LIMIT 2000;

-- name: due_streams
-- A time far ahead was set while the clock was wrong.
SELECT node, epoch, name,
  CASE WHEN retry_at BETWEEN now() AND now() + interval '1 day' THEN extract(epoch FROM retry_at - now()) ELSE 0 END::float8
    AS in_seconds
FROM streams WHERE received > settled AND (hashtext(node) & 2147483647) % $2 = $1;

-- name: stream
-- One statement, so that the held and the overtaken rules are those of exactly this position.
SELECT received, settled, failures,
  ARRAY(SELECT ARRAY[assignment, seq] FROM held h WHERE (h.node, h.epoch) = ($1, $2) AND h.name <> $3) AS held,
  ARRAY(
    SELECT ARRAY[overtaken_assignment, through, overtaken_seq, freeing_seq] FROM flows
    WHERE node = $1 AND direction = 'up' AND through < overtaken_seq
  ) AS behind
FROM streams WHERE (node, epoch, name) = ($1, $2, $3);

-- name: bodies
SELECT first_turn, body FROM inbox WHERE (node, epoch, stream) = ($1, $2, $3) AND last_turn > $4 AND first_turn <= $5
ORDER BY first_turn;

-- name: settle_stream
UPDATE streams SET settled = $4, failures = 0, retry_at = '-infinity'
WHERE (node, epoch, name) = ($1, $2, $3);

-- name: trim_inbox
DELETE FROM inbox WHERE (node, epoch, stream) = ($1, $2, $3) AND last_turn <= $4;

-- name: note_failure
UPDATE streams SET failures = failures + 1, retries = retries + 1, last_error = $4, last_error_at = now(),
  retry_at = now() + $5::interval
WHERE (node, epoch, name) = ($1, $2, $3);

-- name: retry_held_streams
UPDATE streams SET retry_at = '-infinity' WHERE (node, epoch, name) IN (
  SELECT node, epoch, name FROM streams WHERE node = $1 AND epoch = $2 AND name <> $3 AND received > settled
  FOR UPDATE SKIP LOCKED
);
