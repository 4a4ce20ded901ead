import java.io.File;
import java.net.InetSocketAddress;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.concurrent.CompletableFuture;
import java.util.stream.Stream;
import org.apache.zookeeper.AddWatchMode;
import org.apache.zookeeper.CreateMode;
import org.apache.zookeeper.KeeperException;
import org.apache.zookeeper.Op;
import org.apache.zookeeper.OpResult;
import org.apache.zookeeper.Watcher;
import org.apache.zookeeper.ZooDefs.Ids;
import org.apache.zookeeper.ZooDefs.Perms;
import org.apache.zookeeper.ZooKeeper;
import org.apache.zookeeper.data.ACL;
import org.apache.zookeeper.data.Id;
import org.apache.zookeeper.data.Stat;
import org.apache.zookeeper.server.ServerCnxnFactory;
import org.apache.zookeeper.server.ZooKeeperServer;

/** Sends the same seeded operations to ZooKeeper and to a group, and compares all that comes back. */
public final class Differential {
    /** Client 0 has a digest identity. Only client 2 sets lasting watches, and it sets no others. */
    private static final int CLIENTS = 3;
    /** The group removes empty containers by its own clock, and the server here never does. */
    private static final boolean SWEPT = System.getenv("SWEPT") != null;

    private final List<String> servers;
    private final Random random;
    private final String root;
    private final ZooKeeper[] clients = new ZooKeeper[CLIENTS];
    private final List<List<String>> events = Stream.<List<String>>generate(ArrayList::new).limit(CLIENTS).toList();
    /** Zxids and session ids differ between servers, so each is named by when it first showed. */
    private final Map<Long, Integer> zxids = new HashMap<>();
    private final Map<Long, Integer> owners = new HashMap<>(Map.of(0L, 0));

    private Differential(List<String> servers, long seed) throws Exception {
        this.servers = servers;
        random = new Random(seed);
        root = "/seed" + seed;
        for (int client = 0; client < CLIENTS; client++) {
            connect(client);
        }
        clients[0].create(root, null, Ids.OPEN_ACL_UNSAFE, CreateMode.PERSISTENT);
    }

    public static void main(String[] arguments) {
        try {
            System.setProperty("zookeeper.extendedTypesEnabled", "true");
            System.setProperty("zookeeper.forceSync", "no");
            ServerCnxnFactory real = ServerCnxnFactory.createFactory(new InetSocketAddress("127.0.0.1", 0), 0);
            real.startup(new ZooKeeperServer(new File("."), new File("."), 3000));
            for (long seed = 0; seed < Long.parseLong(arguments[0]); seed++) {
                Differential theirs = new Differential(List.of("127.0.0.1:" + real.getLocalPort()), seed);
                compare(theirs, new Differential(Stage.SERVERS, seed));
            }
            System.exit(0);
        } catch (Exception | AssertionError failure) {
            failure.printStackTrace();
            System.exit(1);
        }
    }

    private static void compare(Differential theirs, Differential ours) throws Exception {
        for (int step = 0; step < 500; step++) {
            String expected = theirs.step();
            System.out.println(expected);
            Stage.same(expected, ours.step());
        }
        for (int client = 0; client < CLIENTS; client++) {
            theirs.clients[client].close();
            ours.clients[client].close();
        }
    }

    private void connect(int client) throws Exception {
        List<String> heard = events.get(client);
        clients[client] = new ZooKeeper(servers.get(client % servers.size()), 60_000, event -> {
            if (event.getPath() != null) {
                heard.add(event.getType() + " " + event.getPath());
            }
        });
        if (client == 0) {
            clients[client].addAuthInfo("digest", "alice:secret".getBytes());
        }
    }

    private String step() throws Exception {
        int client = random.nextInt(CLIENTS);
        int kind = random.nextInt(100);
        String path = path();
        // A read through another member sees the last write only after a sync.
        settle();
        String result;
        try {
            result = String.valueOf(call(client, kind, path));
        } catch (KeeperException refusal) {
            result = refusal.code() + " " + describe(refusal.getResults());
        }
        settle();
        String line = "client " + client + " kind " + kind + " " + path + ": " + result + " " + events;
        events.forEach(List::clear);
        return line;
    }

    /** Callbacks and events share a thread, so after this every event has been heard. */
    private void settle() {
        List<CompletableFuture<Integer>> answers = new ArrayList<>();
        for (ZooKeeper client : clients) {
            CompletableFuture<Integer> answer = new CompletableFuture<>();
            client.sync("/", (code, path, context) -> answer.complete(code), null);
            answers.add(answer);
        }
        answers.forEach(answer -> Stage.same(0, answer.join()));
    }

    private Object call(int client, int kind, String path) throws Exception {
        ZooKeeper zk = clients[client];
        Stat stat = new Stat();
        boolean watch = client != 2 && random.nextBoolean();
        if (kind < 22) {
            CreateMode mode = mode();
            return zk.create(path, value(), acl(), mode, stat, mode.isTTL() ? 3_600_000 : -1) + describe(stat);
        } else if (kind < 34) {
            zk.delete(path, version());
        } else if (kind < 44) {
            return describe(zk.setData(path, value(), version()));
        } else if (kind < 52) {
            return Arrays.toString(zk.getData(path, watch, stat)) + describe(stat);
        } else if (kind < 58) {
            return describe(zk.exists(path, watch));
        } else if (kind < 66) {
            return sorted(zk.getChildren(path, watch, stat)) + describe(stat);
        } else if (kind < 70) {
            return zk.getACL(path, stat).toString().replace("\n", "") + describe(stat);
        } else if (kind < 74) {
            return describe(zk.setACL(path, acl(), version()));
        } else if (kind < 86) {
            return describe(zk.multi(Stream.generate(this::op).limit(1 + random.nextInt(3)).toList()));
        } else if (kind < 89) {
            return describe(zk.multi(List.of(Op.getData(path), Op.getChildren(path()))));
        } else if (kind < 92) {
            return zk.getAllChildrenNumber(path) + " " + sorted(zk.getEphemerals(root));
        } else if (kind < 95) {
            boolean flat = path.endsWith("a");
            clients[2].addWatch(path, flat ? AddWatchMode.PERSISTENT : AddWatchMode.PERSISTENT_RECURSIVE);
        } else if (kind < 98) {
            Watcher.WatcherType type = client == 2 ? Watcher.WatcherType.Any : pick(Watcher.WatcherType.values());
            zk.removeAllWatches(path, type, false);
        } else if (kind < 99) {
            return sorted(zk.whoAmI().stream().map(who -> who.getAuthScheme() + " " + who.getUser()).toList());
        } else {
            // The order in which ZooKeeper deletes a session's keys is not defined.
            zk.close();
            connect(client);
            settle();
            events.get(client).clear();
            events.forEach(heard -> {
                heard.removeIf(event -> event.startsWith("NodeChildrenChanged"));
                Collections.sort(heard);
            });
        }
        return "done";
    }

    private Op op() {
        CreateMode mode = mode();
        return switch (random.nextInt(5)) {
            case 0, 1 -> Op.create(path(), value(), acl(), mode.isTTL() ? CreateMode.PERSISTENT : mode);
            case 2 -> Op.delete(path(), version());
            case 3 -> Op.setData(path(), value(), version());
            default -> Op.check(path(), version());
        };
    }

    private <T> T pick(T[] choices) {
        return choices[random.nextInt(choices.length)];
    }

    private String path() {
        return root + pick(new String[] {"/a", "/a", "/b", "/c", "/a/a", "/a/b", "/b/a", "/a/a/a", "/é"});
    }

    private byte[] value() {
        return pick(new byte[][] {null, {}, {1}, {2, 3}});
    }

    private int version() {
        return Math.max(-1, random.nextInt(8) - 5);
    }

    private CreateMode mode() {
        CreateMode mode = random.nextBoolean() ? CreateMode.PERSISTENT : pick(CreateMode.values());
        return mode.isContainer() && SWEPT ? CreateMode.PERSISTENT : mode;
    }

    private List<ACL> acl() {
        ACL owner = new ACL(Perms.ALL, Ids.AUTH_IDS);
        ACL anyone = new ACL(random.nextInt(32), Ids.ANYONE_ID_UNSAFE);
        return switch (random.nextInt(24)) {
            case 0 -> Arrays.asList(owner);
            case 1, 2 -> Arrays.asList(owner, anyone, anyone);
            case 3 -> only("ip", pick(new String[] {"127.0.0.0/8", "10.0.0.1", "x"}));
            case 4 -> only(pick(new String[] {"digest", "world", "nonsense"}), "bob");
            default -> Ids.OPEN_ACL_UNSAFE;
        };
    }

    private static List<ACL> only(String scheme, String id) {
        return Arrays.asList(new ACL(Perms.ALL, new Id(scheme, id)));
    }

    private static List<String> sorted(List<String> texts) {
        return texts.stream().sorted().toList();
    }

    private String describe(List<OpResult> results) {
        return results == null ? "" : results.stream().map(this::describe).toList().toString();
    }

    private String describe(OpResult result) {
        String details = "";
        if (result instanceof OpResult.CreateResult created) {
            details = created.getPath() + describe(created.getStat());
        } else if (result instanceof OpResult.SetDataResult set) {
            details = describe(set.getStat());
        } else if (result instanceof OpResult.GetDataResult got) {
            details = Arrays.toString(got.getData()) + describe(got.getStat());
        } else if (result instanceof OpResult.GetChildrenResult listed) {
            details = sorted(listed.getChildren()).toString();
        } else if (result instanceof OpResult.ErrorResult error) {
            details = String.valueOf(error.getErr());
        }
        return result.getType() + " " + details;
    }

    private String describe(Stat stat) {
        if (stat == null) {
            return " no stat";
        }
        return " " + List.of(
            name(zxids, stat.getCzxid()), name(zxids, stat.getMzxid()), name(zxids, stat.getPzxid()),
            stat.getVersion(), stat.getCversion(), stat.getAversion(), name(owners, stat.getEphemeralOwner()),
            stat.getDataLength(), stat.getNumChildren(), stat.getCtime() > 0 && stat.getMtime() >= stat.getCtime());
    }

    private static int name(Map<Long, Integer> names, long value) {
        names.putIfAbsent(value, names.size());
        return names.get(value);
    }
}
