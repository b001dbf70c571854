//! One server process.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use redis::{Cmd, FromRedisValue, RedisResult};
use tempfile::TempDir;

use crate::admin::{self, Admin};
use crate::port::Port;
use crate::process::Process;
use crate::{Certificates, Commands, eventually_some};

/// Tries at finding a port that no program outside the testbed listens on.
const ATTEMPTS: usize = 20;

#[derive(Clone, Debug, Default)]
pub(crate) enum Mode {
    #[default]
    Standalone,
    ClusterNode,
    /// With these lines of configuration.
    Sentinel(String),
}

#[derive(Clone, Copy, Debug, Default)]
enum Transport {
    #[default]
    Tcp,
    Unix,
    Tls,
    MutualTls,
}

/// The options of a [`Server`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ServerBuilder {
    mode: Mode,
    transport: Transport,
    password: Option<String>,
    args: Vec<String>,
}

impl ServerBuilder {
    /// Adds to the command line, as in `["--maxmemory", "2mb"]`.
    pub fn args(mut self, args: impl IntoIterator<Item: Into<String>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Requires a password of the default user. [`Server::url`] includes it.
    pub fn password(mut self, password: &str) -> Self {
        self.password = Some(password.to_owned());
        self
    }

    /// Listens on a Unix socket only.
    pub fn unix_socket(mut self) -> Self {
        self.transport = Transport::Unix;
        self
    }

    /// Speaks TLS only, under a private authority: see [`Server::certificates`].
    pub fn tls(mut self) -> Self {
        self.transport = Transport::Tls;
        self
    }

    /// Like [`tls`](Self::tls), and requires a client certificate.
    pub fn mutual_tls(mut self) -> Self {
        self.transport = Transport::MutualTls;
        self
    }

    pub(crate) fn mode(mut self, mode: Mode) -> Self {
        self.mode = mode;
        self
    }

    /// Starts the server and waits until it answers.
    pub async fn start(self) -> Server {
        for _ in 0..ATTEMPTS {
            let server = self.prepare();
            match server.launch(&[]).await {
                Ok(()) => return server,
                Err(log) if log.contains("Address already in use") => {}
                Err(log) => panic!("the server did not start:\n{log}"),
            }
        }
        panic!("{ATTEMPTS} ports in a row were in use");
    }

    fn prepare(&self) -> Server {
        let dir = TempDir::with_prefix("testbed-").expect("create a temporary directory");
        let admin = Admin::new(dir.path().join("socket"));
        let port = Port::reserve();
        let mut config = vec![
            "bind 127.0.0.1".to_owned(),
            format!("dir {:?}", dir.path()),
            format!("unixsocket {:?}", admin.socket),
            Admin::acl(),
        ];
        config.extend(self.password.iter().map(|it| format!("requirepass {it:?}")));
        config.push(match self.transport {
            Transport::Tcp => format!("port {}", port.number),
            Transport::Unix => "port 0".to_owned(),
            Transport::Tls => format!("port 0\ntls-port {}\ntls-auth-clients no", port.number),
            Transport::MutualTls => format!("port 0\ntls-port {}", port.number),
        });

        let config_path = dir.path().join("redis.conf");
        let mut args = vec![config_path.display().to_string()];
        let mut bus = None;
        match &self.mode {
            Mode::Standalone => config.push(DATA_NODE.to_owned()),
            Mode::ClusterNode => {
                let bus = bus.insert(Port::reserve()).number;
                config.push(format!("{DATA_NODE}\ncluster-enabled yes\ncluster-port {bus}"));
            }
            Mode::Sentinel(lines) => {
                config.push(lines.clone());
                args.push("--sentinel".to_owned());
            }
        }
        let certificates =
            matches!(self.transport, Transport::Tls | Transport::MutualTls).then(|| {
                let (certificates, files) =
                    Certificates::generate(dir.path()).expect("certificates");
                args.extend(files);
                certificates
            });
        args.extend_from_slice(&self.args);

        Server {
            process: Mutex::default(),
            config: config.join("\n") + "\n",
            config_path,
            args,
            transport: self.transport,
            password: self.password.clone(),
            certificates,
            admin,
            port,
            bus,
            dir,
        }
    }
}

/// No snapshots unless asked for, and replicas that are usable at once.
const DATA_NODE: &str = "save \"\"
enable-debug-command local
repl-diskless-sync-delay 0
repl-ping-replica-period 1";

/// A `redis-server` on a loopback port that stays its own through restarts. Killed on drop.
#[derive(Debug)]
pub struct Server {
    // First, so that it dies before its ports and directory are given up.
    process: Mutex<Option<Process>>,
    config: String,
    config_path: PathBuf,
    args: Vec<String>,
    transport: Transport,
    password: Option<String>,
    certificates: Option<Certificates>,
    admin: Admin,
    port: Port,
    bus: Option<Port>,
    dir: TempDir,
}

/// Starting and addressing.
impl Server {
    /// Starts a plain server and waits until it answers.
    pub async fn start() -> Self {
        Self::builder().start().await
    }

    /// A server with options.
    pub fn builder() -> ServerBuilder {
        ServerBuilder::default()
    }

    /// The URL for a client, with the password if there is one.
    pub fn url(&self) -> String {
        self.url_through(self.addr())
    }

    pub(crate) fn url_through(&self, addr: SocketAddr) -> String {
        let escape = |text: &String| -> String {
            let byte = |byte: u8| match byte.is_ascii_alphanumeric() {
                true => char::from(byte).to_string(),
                false => format!("%{byte:02X}"),
            };
            text.bytes().map(byte).collect()
        };
        let password = self.password.as_ref().map(escape);
        let login = password.as_ref().map(|it| format!(":{it}@"));
        let login = login.unwrap_or_default();
        match self.transport {
            Transport::Tcp => format!("redis://{login}{addr}"),
            Transport::Tls | Transport::MutualTls => format!("rediss://{login}{addr}"),
            Transport::Unix => {
                let query = password.map(|it| format!("?pass={it}")).unwrap_or_default();
                format!("redis+unix://{}{query}", self.socket_path().display())
            }
        }
    }

    /// The TCP address.
    pub fn addr(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.port()).into()
    }

    /// The TCP port.
    pub fn port(&self) -> u16 {
        self.port.number
    }

    pub(crate) fn bus_port(&self) -> u16 {
        self.bus.as_ref().expect("not a cluster node").number
    }

    /// The Unix socket, which every server has.
    pub fn socket_path(&self) -> &Path {
        &self.admin.socket
    }

    /// What a client needs for a server started with TLS.
    pub fn certificates(&self) -> &Certificates {
        self.certificates.as_ref().expect("not a TLS server")
    }

    /// What the server has printed since it last started.
    pub fn log(&self) -> String {
        fs::read_to_string(self.log_path()).unwrap_or_default()
    }

    fn log_path(&self) -> PathBuf {
        self.dir.path().join("log")
    }

    /// Fails with the log if the process exits, as it does when it cannot have its port.
    async fn launch(&self, extra: &[String]) -> Result<(), String> {
        // Written anew because a sentinel has its data nodes rewrite theirs.
        fs::write(&self.config_path, &self.config).expect("write the configuration");
        self.admin.reset_counts();
        let args = [&self.args, extra].concat();
        let process = Process::spawn(self.dir.path(), &self.log_path(), &args);
        *self.process.lock().unwrap() = Some(process);

        eventually_some("the server starts", || async {
            if self.with_process(Process::has_exited) {
                return Some(Err(self.log()));
            }
            let info: String = self.try_run(&["INFO"]).await.ok()?;
            (!info.contains("\nloading:1")).then_some(Ok(()))
        })
        .await
    }
}

/// Faults.
impl Server {
    /// Sends SIGKILL. The process is gone when this returns.
    pub fn kill(&self) {
        self.process.lock().unwrap().take();
    }

    /// Kills the server if it runs, and starts it empty on the same port.
    pub async fn restart(&self) {
        self.restart_with(&[]).await;
    }

    /// Like [`restart`](Self::restart), with more arguments for this run only.
    pub async fn restart_with(&self, args: &[&str]) {
        self.kill();
        let _ = fs::remove_file(self.dir.path().join("dump.rdb"));
        self.relaunch(args).await;
    }

    /// Takes the snapshot for [`restart_from_snapshot`](Self::restart_from_snapshot).
    pub async fn save_snapshot(&self) {
        self.run::<()>(&["SAVE"]).await;
        self.copy("dump.rdb", "snapshot.rdb");
    }

    /// Kills the server if it runs, and starts it with the data of the last saved snapshot.
    pub async fn restart_from_snapshot(&self) {
        self.kill();
        self.copy("snapshot.rdb", "dump.rdb");
        self.relaunch(&[]).await;
    }

    /// Sends SIGSTOP: connections stay open and new ones are accepted, but nothing is answered.
    pub fn freeze(&self) {
        self.with_process(Process::freeze);
    }

    /// Sends SIGCONT. The server then runs whatever it was sent while frozen.
    pub fn thaw(&self) {
        self.with_process(Process::thaw);
    }

    /// Whether the server is neither dead nor frozen.
    pub fn is_up(&self) -> bool {
        let process = self.process.lock().unwrap();
        (process.as_ref()).is_some_and(|process| !process.has_exited() && !process.is_frozen())
    }

    async fn relaunch(&self, args: &[&str]) {
        let args: Vec<_> = args.iter().map(ToString::to_string).collect();
        if let Err(log) = self.launch(&args).await {
            panic!("the server did not restart:\n{log}");
        }
    }

    fn copy(&self, from: &str, to: &str) {
        let dir = self.dir.path();
        fs::copy(dir.join(from), dir.join(to)).expect("a snapshot was saved");
    }

    fn with_process<T>(&self, action: impl FnOnce(&Process) -> T) -> T {
        let result = self.process.lock().unwrap().as_ref().map(action);
        result.expect("the server was killed")
    }
}

/// Inspection. These run with full rights in database 0, each on a connection of its own.
impl Server {
    /// Runs a command, as in `run::<()>(&["SCRIPT", "FLUSH"])`, and panics if it fails.
    pub async fn run<T: FromRedisValue>(&self, words: &[&str]) -> T {
        let reply = self.try_run(words).await;
        reply.unwrap_or_else(|error| panic!("{words:?} on {}: {error}", self.addr()))
    }

    /// Runs a command that may fail.
    pub async fn try_run<T: FromRedisValue>(&self, words: &[&str]) -> RedisResult<T> {
        self.query(Cmd::new().arg(words)).await
    }

    /// Runs a command whose arguments need not be text.
    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        self.admin.query(command).await
    }

    /// One field of `INFO`, such as `role`, if the server has it.
    pub async fn info(&self, field: &str) -> Option<String> {
        self.run::<redis::InfoDict>(&["INFO"]).await.get(field)
    }

    /// The commands run since the server started, apart from those sent through this handle.
    pub async fn commands(&self) -> Commands {
        self.admin.commands().await.expect("INFO commandstats")
    }

    /// The commands run since `mark` was taken with [`commands`](Self::commands).
    pub async fn commands_since(&self, mark: &Commands) -> Commands {
        self.commands().await.since(mark)
    }

    /// How many clients are connected, apart from this handle and replication.
    pub async fn clients(&self) -> usize {
        let ours = format!(" user={} ", admin::USER);
        let mut count = 0;
        for kind in ["normal", "pubsub"] {
            let list: String = self.run(&["CLIENT", "LIST", "TYPE", kind]).await;
            count += list.lines().filter(|line| !line.contains(&ours)).count();
        }
        count
    }

    /// The keys that match a glob, sorted. Bytes that are not UTF-8 are replaced.
    pub async fn keys(&self, pattern: &str) -> Vec<String> {
        let keys: Vec<Vec<u8>> = self.run(&["KEYS", pattern]).await;
        let text = |key: &Vec<u8>| String::from_utf8_lossy(key).into_owned();
        let mut keys: Vec<_> = keys.iter().map(text).collect();
        keys.sort();
        keys
    }

    pub(crate) async fn is_synced_replica(&self) -> bool {
        self.info("master_link_status").await.as_deref() == Some("up")
    }

    pub(crate) async fn is_primary(&self) -> bool {
        self.is_up() && self.info("role").await.as_deref() == Some("master")
    }
}
