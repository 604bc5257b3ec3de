package child

import "flag"

// Topics is the flag that makes a broadcast server send each message only to the subscribers of its topic.
var Topics = flag.Bool("topics", false, "route by the topic in the last bytes of each message, for WebSocket servers")

// Clients are numbered in the order in which they join. TopicClientCount of them make 10,000 topics of
// SubscribersPerTopic subscribers.
const (
	TopicClientCount    = 1000
	TopicsPerClient     = 100
	SubscribersPerTopic = TopicClientCount / topicsPerLayer
	TopicSize           = 2   // the length of a topic's name
	topicsPerLayer      = 100 // each client subscribes to one topic of each of TopicsPerClient layers
)

// ComputeTopic returns the name of a client's topic in the given layer. Each layer groups the clients differently.
func ComputeTopic(client, layer int) [TopicSize]byte {
	return [TopicSize]byte{byte(layer), byte((client + client/topicsPerLayer*layer) % topicsPerLayer)}
}

// ListTopics returns the topics of a client.
func ListTopics(client int) (topics []string) {
	for layer := range TopicsPerClient {
		topic := ComputeTopic(client, layer)
		topics = append(topics, string(topic[:]))
	}
	return topics
}

// ExtractTopic returns the name of the topic of a message.
func ExtractTopic(message []byte) []byte { return message[len(message)-TopicSize:] }
