// Server uses chi, gin, go-redis and database/sql correctly. A test replaces each call of
// bartender.Offload in turn with callInline.
package main

import (
	"context"
	"database/sql"
	"encoding/json"
	"log"
	"log/slog"
	"net/http"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/go-chi/chi/v5"
	"github.com/go-chi/chi/v5/middleware"
	"github.com/redis/go-redis/v9"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
)

func callInline[T any](c *bartender.Context, fn func(context.Context) (T, error)) (T, error) {
	return fn(c.Ctx())
}

type repository interface {
	listUsers(ctx context.Context) ([]string, error)
}

type sqlRepository struct{ db *sql.DB }

func (r *sqlRepository) listUsers(ctx context.Context) (names []string, err error) {
	rows, err := r.db.QueryContext(ctx, "select name from users")
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	for rows.Next() {
		var name string
		if err := rows.Scan(&name); err != nil {
			return nil, err
		}
		names = append(names, name)
	}
	return names, rows.Err()
}

type server struct {
	loop     *bartender.Context
	db       *sql.DB
	users    repository
	redis    *redis.Client
	counters redis.Cmdable
	client   *http.Client
	hits     map[string]int
}

func (s *server) requireSession(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, err := bartender.Offload(s.loop, func(ctx context.Context) (string, error) {
			return s.redis.Get(ctx, r.Header.Get("Session")).Result()
		})
		if err != nil {
			http.Error(w, err.Error(), http.StatusUnauthorized)
			return
		}
		next.ServeHTTP(w, r)
	})
}

func (s *server) handleUsers(w http.ResponseWriter, r *http.Request) {
	names, err := bartender.Offload(s.loop, func(ctx context.Context) ([]string, error) { return s.users.listUsers(ctx) })
	s.hits[chi.URLParam(r, "team")]++
	slog.Info("listed users", "error", err, "pool", s.redis.PoolStats())
	json.NewEncoder(w).Encode(names)
}

func (s *server) handleReport(w http.ResponseWriter, r *http.Request) {
	names, _ := s.users.listUsers(r.Context())
	json.NewEncoder(w).Encode(names)
}

func (s *server) handleVisit(g *gin.Context) {
	count, _ := bartender.Offload(s.loop, func(ctx context.Context) (int64, error) {
		return s.counters.Incr(ctx, g.Param("page")).Result()
	})
	if response, err := s.client.Get("http://localhost/audit"); err == nil {
		response.Body.Close()
	}
	g.JSON(http.StatusOK, gin.H{"count": count})
}

func (s *server) handleOrder(g *gin.Context) {
	var order struct{ Item string }
	if g.ShouldBindJSON(&order) != nil {
		g.AbortWithStatus(http.StatusBadRequest)
		return
	}
	_, err := bartender.Offload(s.loop, func(ctx context.Context) (sql.Result, error) {
		return s.db.ExecContext(ctx, "insert into orders values (?)", order.Item)
	})
	g.String(http.StatusOK, "%v", err)
}

func (s *server) flushHits() {
	for s.loop.Sleep(time.Second) == nil {
		pipeline := s.redis.Pipeline()
		for team, count := range s.hits {
			pipeline.IncrBy(s.loop.Ctx(), team, int64(count))
		}
		clear(s.hits)
		bartender.Offload(s.loop, func(ctx context.Context) ([]redis.Cmder, error) { return pipeline.Exec(ctx) })
	}
}

func (s *server) buildRouter() http.Handler {
	engine := gin.New()
	engine.Use(gin.Logger(), gin.Recovery())
	shop := engine.Group("/shop")
	shop.GET("/visit/:page", s.handleVisit)
	shop.POST("/order", s.handleOrder)

	r := chi.NewRouter()
	r.Use(middleware.Logger, middleware.Recoverer, s.requireSession)
	r.Route("/teams/{team}", func(r chi.Router) {
		r.Get("/users", s.handleUsers)
		r.With(fiberhttp.Blocking).Get("/report", s.handleReport)
	})
	r.Mount("/shop", engine)
	return r
}

func main() {
	db, err := sql.Open("postgres", "")
	if err != nil || db.Ping() != nil {
		log.Fatal("the database is unavailable")
	}
	log.Fatal(bartender.Run(context.Background(), func(c *bartender.Context) error {
		client := redis.NewClient(&redis.Options{Dialer: fibernet.DialContext(c)})
		s := &server{loop: c, db: db, users: &sqlRepository{db}, redis: client, counters: client,
			client: &http.Client{Transport: fiberhttp.NewTransport(c)}, hits: map[string]int{}}
		c.Go(s.flushHits)
		l, err := fibernet.Listen(c, "tcp", "127.0.0.1:8080")
		if err != nil {
			return err
		}
		return fiberhttp.Serve(l, s.buildRouter())
	}))
}
