-- name: lock_people
SELECT pg_advisory_xact_lock(hashtext('hawser people'));

-- name: find_credential
SELECT p.name, p.roles, t.id AS token, t.expires_at, root.id AS root,
  CASE WHEN root.revoked THEN 'been revoked' WHEN t.expires_at <= now() THEN 'expired' END AS ended
FROM tokens t JOIN tokens root ON root.id = coalesce(t.root, t.id) JOIN people p ON p.name = t.person
WHERE t.hash = $1 AND t.kind = ANY($2);

-- name: has_administrator
-- Whether some administrator has a valid token.
SELECT EXISTS (SELECT FROM people JOIN working_tokens ON person = name WHERE 'administrator' = ANY(roles));

-- name: make_administrator
INSERT INTO people VALUES ($1, '{administrator}') ON CONFLICT (name) DO UPDATE SET roles = excluded.roles;

-- name: find_people
SELECT name, roles, (
  SELECT coalesce(jsonb_agg(jsonb_build_object('id', id, 'expires_at', expires_at) ORDER BY id), '[]')
  FROM working_tokens WHERE person = name
) AS tokens
FROM people WHERE ($1::text IS NULL OR name = $1) AND ($2::text IS NULL OR name > $2) ORDER BY name LIMIT $3;

-- name: add_person
-- Returns no row if the name is taken.
INSERT INTO people VALUES ($1, $2) ON CONFLICT DO NOTHING RETURNING name;

-- name: set_roles
UPDATE people SET roles = $2 WHERE name = $1;

-- name: remove_person
DELETE FROM people WHERE name = $1;

-- name: add_token
INSERT INTO tokens (person, kind, hash, expires_at) VALUES ($1, 'token', $2, now() + $3::interval) RETURNING id, expires_at;

-- name: derive_token
-- Makes a sign-in link or a session from the valid token $1. It expires no later than that token.
INSERT INTO tokens (person, root, kind, hash, expires_at)
SELECT person, id, $2, $3, least(expires_at, now() + $4::interval) FROM working_tokens WHERE id = $1 RETURNING expires_at;

-- name: delete_derived_token
-- Deletes the sign-in link or session $1, and all that have expired.
DELETE FROM tokens WHERE kind <> 'token' AND (id = $1 OR expires_at < now());

-- name: revoke_tokens
-- Revokes the person's token $2, or all of them if $2 is null.
UPDATE tokens SET revoked = true WHERE person = $1 AND kind = 'token' AND ($2::bigint IS NULL OR id = $2);
