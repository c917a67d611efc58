-- Runs once, when PostgreSQL's volume is new.
\getenv owner POSTGRES_OWNER_PASSWORD
\getenv hawser POSTGRES_HAWSER_PASSWORD
\getenv temporal POSTGRES_TEMPORAL_PASSWORD

CREATE ROLE hawser_owner LOGIN PASSWORD :'owner';
CREATE ROLE hawser LOGIN PASSWORD :'hawser';
CREATE DATABASE hawser OWNER hawser_owner;

CREATE ROLE temporal LOGIN PASSWORD :'temporal';
CREATE DATABASE temporal OWNER temporal;
CREATE DATABASE temporal_visibility OWNER temporal;
