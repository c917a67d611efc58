-- name: lock_stream
SELECT received, ready, settled FROM streams WHERE (node, epoch, name) = ($1, $2, $3) FOR UPDATE;

-- name: store_batch
INSERT INTO inbox VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) ON CONFLICT DO NOTHING;

-- name: batches_beyond
SELECT first_seq, last_seq, boundary, size_bytes FROM inbox
WHERE (node, epoch, stream) = ($1, $2, $3) AND last_seq > $4 ORDER BY first_seq, last_seq LIMIT 2000;

-- name: advance_received
UPDATE streams SET received = $4, ready = $5 WHERE (node, epoch, name) = ($1, $2, $3);

-- name: due_streams
SELECT node, epoch, name, greatest(0, extract(epoch FROM greatest(retry_at, now()) - now()))::float8 AS in_seconds
FROM streams WHERE ready > settled AND (hashtext(node) & 2147483647) % $2 = $1;

-- name: stream
-- One statement, so that the held rules are those of exactly this position.
SELECT ready, settled, failures,
  ARRAY(SELECT ARRAY[assignment, seq] FROM held h WHERE (h.node, h.epoch) = ($1, $2) AND h.name <> $3) AS held
FROM streams WHERE (node, epoch, name) = ($1, $2, $3);

-- name: bodies
SELECT body FROM inbox WHERE (node, epoch, stream) = ($1, $2, $3) AND last_seq > $4 AND first_seq <= $5
ORDER BY first_seq, last_seq;

-- name: settle_stream
UPDATE streams SET settled = $4, failures = 0, retry_at = '-infinity'
WHERE (node, epoch, name) = ($1, $2, $3);

-- name: trim_inbox
DELETE FROM inbox WHERE (node, epoch, stream) = ($1, $2, $3) AND last_seq <= $4;

-- name: extend_held_stream
INSERT INTO streams (node, epoch, name, received, ready) VALUES ($1, $2, $3, $4, $4)
ON CONFLICT (node, epoch, name) DO UPDATE SET received = $4, ready = $4;

-- name: note_failure
UPDATE streams SET failures = failures + 1, retries = retries + 1, last_error = $4, retry_at = now() + $5::interval
WHERE (node, epoch, name) = ($1, $2, $3);

-- name: retry_held_streams
UPDATE streams SET retry_at = '-infinity' WHERE (node, epoch, name) IN (
  SELECT node, epoch, name FROM streams WHERE node = $1 AND epoch = $2 AND name <> $3 AND ready > settled
  FOR UPDATE SKIP LOCKED
);
