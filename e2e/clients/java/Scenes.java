import java.util.List;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.cache.CuratorCache;
import org.apache.curator.framework.recipes.cache.CuratorCacheListener;
import org.apache.curator.framework.recipes.leader.LeaderLatch;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.RetryForever;
import org.apache.zookeeper.CreateMode;
import org.apache.zookeeper.ZooDefs.Ids;
import org.apache.zookeeper.ZooKeeper;
import org.apache.zookeeper.data.Stat;

/** What ZooKeeper's own client, and Curator on top of it, see when things go wrong. */
public final class Scenes {
    private static final BlockingQueue<String> EVENTS = new LinkedBlockingQueue<>();

    private Scenes() {}

    public static void main(String[] arguments) {
        try {
            Scenes.class.getDeclaredMethod(arguments[0]).invoke(null);
            System.exit(0);
        } catch (ReflectiveOperationException failure) {
            failure.printStackTrace();
            System.exit(1);
        }
    }

    /** A client of member 1, with an ephemeral key and a watch on /test. */
    private static ZooKeeper watcher(int timeout) throws Exception {
        ZooKeeper client = new ZooKeeper(
            Stage.SERVERS.get(1), timeout, event -> EVENTS.add(event.getState() + " " + event.getPath()));
        client.create("/test", null, Ids.OPEN_ACL_UNSAFE, CreateMode.PERSISTENT);
        client.create("/mine", null, Ids.OPEN_ACL_UNSAFE, CreateMode.EPHEMERAL);
        client.exists("/test", true);
        return client;
    }

    private static CuratorFramework curator(String servers, int timeout) throws Exception {
        CuratorFramework client = CuratorFrameworkFactory.newClient(servers, timeout, timeout, new RetryForever(50));
        client.start();
        client.blockUntilConnected();
        return client;
    }

    static void serversDown() throws Exception {
        ZooKeeper client = watcher(5_000);
        Stage.direct("down 0");
        Thread.sleep(11_000);
        Stage.direct("up 2");
        Stage.next(EVENTS, "SyncConnected null", "Disconnected null", "SyncConnected null");

        ZooKeeper other = new ZooKeeper(Stage.SERVERS.get(0), 10_000, event -> {});
        Stage.same(client.getSessionId(), other.exists("/mine", false).getEphemeralOwner());
        other.setData("/test", "ZNode2".getBytes(), -1);
        Stage.next(EVENTS, "SyncConnected /test");
    }

    static void cableOut() throws Exception {
        watcher(10_000);
        Stage.direct("isolate 1");
        Thread.sleep(11_000);
        ZooKeeper other = new ZooKeeper(Stage.SERVERS.get(0), 10_000, event -> {});
        // A group that was starved of CPU meanwhile has restarted the session's clock.
        while (other.exists("/mine", false) != null) {
            Thread.sleep(100);
        }
        Stage.direct("heal 1");
        Stage.next(EVENTS, "SyncConnected null", "Disconnected null", "Expired null");
        other.setData("/test", null, -1);
        Stage.same(null, EVENTS.poll(200, TimeUnit.MILLISECONDS));
    }

    static void lockThroughFailover() throws Exception {
        CuratorFramework holder = curator(String.join(",", Stage.SERVERS), 30_000);
        InterProcessMutex held = new InterProcessMutex(holder, "/lock");
        InterProcessMutex wanted = new InterProcessMutex(curator(Stage.SERVERS.get(2), 30_000), "/lock");
        held.acquire();
        for (String command : List.of("stop 0", "start 0", "stop 1", "start 1")) {
            Stage.direct(command);
            Stage.same(false, wanted.acquire(100, TimeUnit.MILLISECONDS));
        }
        held.release();
        Stage.same(true, wanted.acquire(60, TimeUnit.SECONDS));
    }

    static void cache() throws Exception {
        CuratorFramework client = curator(Stage.SERVERS.get(1), 30_000);
        client.create().creatingParentContainersIfNeeded().forPath("/a/b");
        CuratorCache cache = CuratorCache.build(client, "/a");
        cache.listenable().addListener(CuratorCacheListener.builder()
            .forAll((type, before, after) -> EVENTS.add(type.name()))
            .forInitialized(() -> EVENTS.add("INITIALIZED"))
            .build());
        cache.start();
        Stage.next(EVENTS, "NODE_CREATED", "NODE_CREATED", "INITIALIZED");
        client.getConnectionStateListenable().addListener((ignored, state) -> EVENTS.add(state.name()));
        client.create().forPath("/a/b/c");
        Stage.next(EVENTS, "NODE_CREATED");
        client.setData().forPath("/a/b/c", new byte[1]);
        Stage.next(EVENTS, "NODE_CHANGED");
        client.delete().forPath("/a/b/c");
        Stage.next(EVENTS, "NODE_DELETED");
    }

    /**
     * Curator abandons its session during the outage, while the group keeps it for one timeout more.
     * Debian's Curator is too old to compare a key's owner with its own session, so this does.
     */
    static void oneLeaderAfterOutage() throws Exception {
        CuratorFramework leader = curator(Stage.SERVERS.get(0), 3_000);
        LeaderLatch first = new LeaderLatch(leader, "/leader");
        first.start();
        first.await();
        String abandoned = first.getOurPath();
        long session = leader.getZookeeperClient().getZooKeeper().getSessionId();
        Stage.same(session, leader.checkExists().forPath(abandoned).getEphemeralOwner());
        Stage.direct("down 0");
        while (leader.getZookeeperClient().getZooKeeper().getSessionId() == session) {
            Thread.sleep(100);
        }
        Thread.sleep(3_000);
        long recovery = System.nanoTime();
        Stage.direct("up 2");

        CuratorFramework rival = curator(Stage.SERVERS.get(1), 30_000);
        for (Stat stat; (stat = rival.checkExists().forPath(abandoned)) != null; Thread.sleep(10)) {
            Stage.same(session, stat.getEphemeralOwner());
        }
        Stage.same(true, System.nanoTime() - recovery >= 3_000_000_000L);
        first.close();
        LeaderLatch second = new LeaderLatch(rival, "/leader");
        second.start();
        Stage.same(true, second.await(60, TimeUnit.SECONDS));
        Stage.same(1, rival.getChildren().forPath("/leader").size());
    }
}
