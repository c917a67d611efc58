-- name: add_proposal
INSERT INTO proposals (versions, rules, warnings, author) VALUES ($1, $2, $3, $4) RETURNING id;

-- name: proposal
SELECT * FROM proposals WHERE id = $1;

-- name: open_proposals
SELECT * FROM proposals WHERE state = 'open' AND id > $1 ORDER BY id LIMIT $2;

-- name: open_proposal_of
SELECT * FROM proposals WHERE state = 'open' AND versions = $1;

-- name: last_warnings
-- The warnings of the last proposal that had this version of the rule. They may be about its other rules too.
SELECT warnings FROM proposals WHERE versions @> jsonb_build_object($1::text, $2::integer) ORDER BY id DESC LIMIT 1;

-- name: set_warnings
UPDATE proposals SET warnings = $2 WHERE id = $1;

-- name: approve_proposal
UPDATE proposals SET approver = $2 WHERE id = $1;

-- name: close_proposals
-- Closes each open proposal that names a rule of these versions. $2 says whether the versions have been published.
UPDATE proposals SET state = CASE WHEN $2 AND versions = $1 THEN 'published' ELSE 'superseded' END
WHERE state = 'open' AND versions ?| ARRAY(SELECT jsonb_object_keys($1));
