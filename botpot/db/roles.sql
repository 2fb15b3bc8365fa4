-- Create botpot's two roles. Run this script as a superuser, connected to the database that botpot
-- will use, then set each role's password with \password.

-- This role owns the tables and performs all writes.
CREATE ROLE botpot LOGIN;
-- This role is read-only, for dashboards and other users.
CREATE ROLE botpot_reader LOGIN;

REVOKE ALL ON SCHEMA public FROM PUBLIC;
GRANT USAGE, CREATE ON SCHEMA public TO botpot;
GRANT USAGE ON SCHEMA public TO botpot_reader;
ALTER DEFAULT PRIVILEGES FOR ROLE botpot IN SCHEMA public GRANT SELECT ON TABLES TO botpot_reader;
ALTER DEFAULT PRIVILEGES FOR ROLE botpot IN SCHEMA public GRANT SELECT ON SEQUENCES TO botpot_reader;
