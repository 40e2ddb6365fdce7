CREATE TABLE counters (name TEXT PRIMARY KEY, value INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE grants ( id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, record BLOB NOT NULL, ended TEXT);
CREATE TABLE credentials ( hash BLOB PRIMARY KEY, grant_key TEXT NOT NULL, kind TEXT NOT NULL, terms BLOB NOT NULL, spent INTEGER NOT NULL DEFAULT 0) WITHOUT ROWID;
CREATE INDEX credentials_by_grant ON credentials (grant_key);
CREATE TABLE records ( kind TEXT NOT NULL, key TEXT NOT NULL, value BLOB NOT NULL, UNIQUE (kind, key));
INSERT INTO counters VALUES ('agent
worker
$base/ws', 1);
INSERT INTO counters VALUES ('generation
a
$base/ws', 2);
INSERT INTO counters VALUES ('generation
gone
$base/ws', 1);
INSERT INTO counters VALUES ('generation
owner
$base/ws', 1);
INSERT INTO counters VALUES ('generation
run
$base/ws', 1);
INSERT INTO counters VALUES ('generation
worker
$base/ws', 1);
INSERT INTO counters VALUES ('pane', 1);
INSERT INTO counters VALUES ('window', 1);
INSERT INTO grants VALUES (1, '02a248335d2e', CAST('{"key":"02a248335d2e","name":"owner","generation":1,"workspace":"$base/ws","root":"$base/ws","root_identity":"$identity","parent":null,"profile_name":"trusted","profile":{"actions":["files.read","files.write","memory.read","memory.write","terminal","checks"],"read":["**"],"write":["**"],"trusted":true,"siblings":true,"gate_writes":false,"agent_kinds":null,"network":true,"git_read_only":false,"mounts":[],"writable_mounts":[],"pass_env":[],"env":{}},"created_at":1798225028.2333574,"expires_at":null,"for_agent":false}' AS BLOB), NULL);
INSERT INTO grants VALUES (2, '3adb33396526', CAST('{"key":"3adb33396526","name":"a","generation":1,"workspace":"$base/ws","root":"$base/ws","root_identity":"$identity","parent":"02a248335d2e","profile_name":"agent","profile":{"actions":["files.read","files.write","memory.read","memory.write","terminal","checks"],"read":["**"],"write":["**"],"trusted":false,"siblings":true,"gate_writes":false,"agent_kinds":null,"network":true,"git_read_only":false,"mounts":[],"writable_mounts":[],"pass_env":[],"env":{}},"created_at":1798225028.5107205,"expires_at":null,"for_agent":false}' AS BLOB), 'replaced');
INSERT INTO grants VALUES (3, 'c7deb95c9e25', CAST('{"key":"c7deb95c9e25","name":"a","generation":2,"workspace":"$base/ws","root":"$base/ws","root_identity":"$identity","parent":"02a248335d2e","profile_name":"offline","profile":{"actions":["files.read","files.write","memory.read","memory.write","terminal","checks"],"read":["src/**","file"],"write":["src/**"],"trusted":false,"siblings":true,"gate_writes":false,"agent_kinds":["pi"],"network":false,"git_read_only":false,"mounts":[],"writable_mounts":[],"pass_env":[],"env":{"MODE":"offline"}},"created_at":1798225028.5482183,"expires_at":null,"for_agent":false}' AS BLOB), NULL);
INSERT INTO grants VALUES (4, '806f957f9e87', CAST('{"key":"806f957f9e87","name":"gone","generation":1,"workspace":"$base/ws","root":"$base/ws","root_identity":"$identity","parent":"02a248335d2e","profile_name":"agent","profile":{"actions":["files.read","files.write","memory.read","memory.write","terminal","checks"],"read":["**"],"write":["**"],"trusted":false,"siblings":true,"gate_writes":false,"agent_kinds":null,"network":true,"git_read_only":false,"mounts":[],"writable_mounts":[],"pass_env":[],"env":{}},"created_at":1798225028.5563056,"expires_at":null,"for_agent":false}' AS BLOB), 'revoked');
INSERT INTO grants VALUES (5, '0363c42cddce', CAST('{"key":"0363c42cddce","name":"worker","generation":1,"workspace":"$base/ws","root":"$base/ws-worktrees/worker","root_identity":"65024:2736947:d71aae3500000000","parent":"02a248335d2e","profile_name":"agent","profile":{"actions":["files.read","files.write","memory.read","memory.write","terminal","checks"],"read":["**"],"write":["**"],"trusted":false,"siblings":true,"gate_writes":false,"agent_kinds":null,"network":true,"git_read_only":false,"mounts":[],"writable_mounts":[],"pass_env":[],"env":{}},"created_at":1798225033.5449107,"expires_at":null,"for_agent":true}' AS BLOB), NULL);
INSERT INTO grants VALUES (6, 'bd01dd589f84', CAST('{"key":"bd01dd589f84","name":"run","generation":1,"workspace":"$base/ws","root":"$base/ws","root_identity":"$identity","parent":"02a248335d2e","profile_name":"agent","profile":{"actions":["files.read","files.write","memory.read","memory.write","terminal","checks"],"read":["**"],"write":["**"],"trusted":false,"siblings":true,"gate_writes":false,"agent_kinds":null,"network":true,"git_read_only":false,"mounts":[],"writable_mounts":[],"pass_env":[],"env":{}},"created_at":1798225035.0688078,"expires_at":null,"for_agent":false}' AS BLOB), NULL);
INSERT INTO credentials VALUES (X'0d6ba19b62531ccb0deb8804313eca283c69560f66f1b7b8a2c1592ae8c35c6b', 'c7deb95c9e25', 'token', X'', 0);
INSERT INTO credentials VALUES (X'191e2885d6d2035d4f79710c8b4545223b556b6ddf783ee4c6e83e4c06dbd958', '02a248335d2e', 'token', X'', 0);
INSERT INTO credentials VALUES (X'26f5388498248b36f591c5e4ea952f745ae5fdc18865dd8840c61ada801b7e4b', '806f957f9e87', 'handle', CAST('{"adapter_version":"0.1.0","host":"local","limits":{"maxRequestBytes":4194304,"maxResponseBytes":4194304,"maxConcurrentRequests":16,"maxQueuedRequests":64,"requestTimeoutMs":30000,"maxIdempotencyKeys":1024,"idempotencyTtlMs":3600000}}' AS BLOB), 0);
INSERT INTO credentials VALUES (X'621fb68d4b3ac4e55f83b505f5c6a5d8f889264e52551b1569a510071b103348', 'c7deb95c9e25', 'handle', CAST('{"adapter_version":"0.1.0","host":"local","limits":{"maxRequestBytes":4194304,"maxResponseBytes":4194304,"maxConcurrentRequests":16,"maxQueuedRequests":64,"requestTimeoutMs":30000,"maxIdempotencyKeys":1024,"idempotencyTtlMs":3600000}}' AS BLOB), 0);
INSERT INTO credentials VALUES (X'8a83665f3798727f14f92ad0e6c99fdab08ee731d6cd644c131223fd2f4fed2a', '3adb33396526', 'token', X'', 0);
INSERT INTO credentials VALUES (X'911bbb712ed33b6a70437279678c3727b69e146552fd236363eecf86cebeba58', '0363c42cddce', 'token', X'', 0);
INSERT INTO credentials VALUES (X'9c383b4fedd111e5f823bd9cb6ddf373a198ab523a3954039eab7721650ea907', 'bd01dd589f84', 'token', X'', 0);
INSERT INTO credentials VALUES (X'd62fea9d24818df8722c6a6020c075441ce8851922e55f6592dc9d80a30c05be', '3adb33396526', 'handle', CAST('{"adapter_version":"0.1.0","host":"local","limits":{"maxRequestBytes":4194304,"maxResponseBytes":4194304,"maxConcurrentRequests":16,"maxQueuedRequests":64,"requestTimeoutMs":30000,"maxIdempotencyKeys":1024,"idempotencyTtlMs":3600000}}' AS BLOB), 0);
INSERT INTO credentials VALUES (X'f3fc2908063f816954db12ccc5d3566fcc0bfc5990552bc1993dc0cf291abce1', '806f957f9e87', 'token', X'', 0);
INSERT INTO records VALUES ('agent', '0363c42cddce', CAST('{"agent_id":"agent-6233-1","name":"worker","generation":1,"kind":"pi","workspace":"$base/ws","cwd":"$base/ws-worktrees/worker","profile":"agent","lineage":["0363c42cddce","02a248335d2e"],"kin":"960ba70ab4c7a4f2e47246e60064a247","worktree":{"repo_root":"$base/ws","source_root":"$base/ws","path":"$base/ws-worktrees/worker","branch":"pebrel/worker","base_commit":"e9bf5e248910275994f91bcaeaa3e0fc28242a86","created":true},"window_id":1,"pane_id":1,"session_id":"pi-session-1","observed":true,"state":"idle","closed_reason":null}' AS BLOB));
INSERT INTO records VALUES ('tether', 'bd01dd589f84', CAST('{"grant":"bd01dd589f84","pid":6443,"started":"eeb1ef0c-ae18-45a9-b3ec-686e5b114c83:2467463"}' AS BLOB));
INSERT INTO records VALUES ('masked-secrets', '$base/ws', CAST('{"root":"$base/ws","paths":["''.env''"]}' AS BLOB));
INSERT INTO records VALUES ('fork', 'gatewayd fork c403892dc3e529c0', CAST('{"worktree":{"repo_root":"$base/ws","source_root":"$base/ws","path":"$base/ws-worktrees/cut","branch":"pebrel/cut","base_commit":"ffae5c3f0d1aaf6a811df583905a9b59156ba71b","created":true},"mark":"gatewayd fork c403892dc3e529c0","folder":true,"branch":false,"registered":false}' AS BLOB));
PRAGMA user_version = 1;
